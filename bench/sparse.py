"""Voxels, kernel maps, sparse layers and whole networks on two LiDAR sweeps.

The baselines are plain PyTorch. On the CPU they include spconv's wheel, if that is installed.
"""

import functools
import importlib
import importlib.util
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

import myop
from bench import sparse_baselines as eager
from bench import sparse_networks, sweeps
from bench.rows import Row, Step, every_gradient, forward, scaled
from myop import reference
from myop.compat.spconv import pytorch as drop_in

SEMANTIC_KITTI = [-51.2, -51.2, -4.0, 51.2, 51.2, 2.4]
KITTI, KITTI_VOXEL = [0.0, -40.0, -3.0, 70.4, 40.0, 1.0], [0.05, 0.05, 0.1]
LAYERS = [(0.05, 32), (0.1, 64), (0.2, 128), (0.4, 256)]  # the voxel's side, and the channels


@dataclass(frozen=True)
class Sites:
    features: Tensor
    indices: Tensor
    shape: list[int]
    batch_size: int

    def on(self, device: torch.device, scale: float) -> "Sites":
        """A part of them, or the same again as a larger batch."""
        count, times = scaled(len(self.indices), scale), math.ceil(scale)
        indices = self.indices.repeat(times, 1)
        indices[:, 0] += torch.arange(times).repeat_interleave(len(self.indices)) * self.batch_size
        features = self.features.repeat(times, 1)
        return Sites(
            features[:count].to(device), indices[:count].to(device), self.shape, times * self.batch_size
        )

    @property
    def grid(self) -> tuple[Tensor, list[int], int]:
        return self.indices, self.shape, self.batch_size


def _mean_points(
    clouds: list[Tensor], size: list[float], bounds: list[float], axes: list[int], shape: list[int]
) -> Sites:
    points, offsets = torch.cat(clouds), torch.tensor([0, *map(len, clouds)]).cumsum(0)
    indices, _, order, ends = myop.voxelize(points, size, bounds, offsets)
    indices, rows = indices[:, axes].unique(dim=0, return_inverse=True)
    return Sites(
        myop.segment_reduce(points, ends, "mean", order)[rows.argsort()], indices, shape, len(clouds)
    )


@functools.cache
def _whole_sweeps(side: float) -> Sites:
    """Far points are moved to the box's faces. The axes are (x, y, z), and the shape suits four halvings."""
    low, high = (
        torch.tensor([*corner, edge]) for corner, edge in [(SEMANTIC_KITTI[:3], 0), (SEMANTIC_KITTI[3:], 1)]
    )
    shape = [round(extent / side) // 16 * 16 + 16 for extent in (high - low)[:3].tolist()]
    bounds = SEMANTIC_KITTI[:3] + [
        start + side * cells for start, cells in zip(SEMANTIC_KITTI, shape, strict=False)
    ]
    return _mean_points(
        [cloud.clamp(low, high) for cloud in sweeps.whole()], [side] * 3, bounds, [0, 3, 2, 1], shape
    )


def _sphere(diameter: int = 256) -> Sites:
    """A shell 1.25 voxels thick, whose sites have more neighbours than a sweep's."""
    radii = (
        (torch.cartesian_prod(*[torch.arange(diameter)] * 3) + (1 - diameter) / 2)
        .norm(dim=1)
        .view([diameter] * 3)
    )
    indices = ((radii - diameter / 2 + 0.625).abs() <= 0.625)[None].nonzero().int()
    return Sites(torch.empty(len(indices), 0), indices, [diameter] * 3, 1)


def _spconv(device: torch.device) -> ModuleType | None:
    return (
        importlib.import_module("spconv.pytorch")
        if device.type == "cpu" and importlib.util.find_spec("spconv")
        else None
    )


def _in_precision(step: Step, tf32: bool) -> Step:
    def run() -> Tensor:
        backends: list[Any] = [torch.backends.cudnn, torch.backends.cuda.matmul]
        before = [backend.allow_tf32 for backend in backends]
        for backend in backends:
            backend.allow_tf32 = tf32
        out = step()
        for backend, allowed in zip(backends, before, strict=True):
            backend.allow_tf32 = allowed
        return out

    return run


def _layer_rows(place: str, sites: Sites, channels: int, precision: str) -> Iterator[Row]:
    device, dtype = sites.indices.device, torch.float16 if precision == "float16" else torch.float32
    features, grad = torch.randn(2, len(sites.indices), channels, device=device, dtype=dtype)
    weight = torch.randn(channels, 3, 3, 3, channels, device=device, dtype=dtype) / math.sqrt(27 * channels)
    neighbors, plan = myop.submanifold_map(*sites.grid, [3])
    functions: dict[str, Callable[..., Tensor]] = {
        "myop": lambda x, w: myop.sparse_conv(x, w, neighbors, None, plan),
        "gather + mm + index_add": eager.convolution(neighbors),
    }
    work = f"sparse_conv {place}, {channels}, {precision}"
    makers: dict[str, Callable[[Callable[..., Tensor]], Step]] = {
        "forward": lambda function: forward(function, features, weight),
        "forward + backward": lambda function: every_gradient(function, [features, weight], grad),
    }
    for name, make in makers.items():
        steps = {key: make(function) for key, function in functions.items()}
        # That wheel's backward needs a GPU, and on several threads its results are not right.
        if name == "forward" and (spconv := _spconv(device)):
            steps["spconv"] = eager.spconv_layer(spconv, features, weight, *sites.grid)
        steps = {key: _in_precision(step, precision == "TF32") for key, step in steps.items()}
        expected = steps["gather + mm + index_add"] if "spconv" in steps else None
        yield Row(
            work, name, steps.pop("myop"), steps, 0, expected, tolerance=2e-3 if precision == "TF32" else 1e-4
        )


def _map_rows(device: torch.device, scale: float) -> Iterator[Row]:
    grid = _whole_sweeps(0.05).on(device, scale).grid
    maps: dict[str, Callable[[ModuleType, bool], Tensor]] = {
        "submanifold_map 0.05 m": lambda module, training: module.submanifold_map(
            *grid, [3], training=training
        )[0],
        "strided_map 0.05 m": lambda module, training: module.strided_map(
            *grid, [3], [2], [1], training=training
        )[1],
    }
    for work, build in maps.items():
        for step, training in [("inference", False), ("training", True)]:
            baselines: dict[str, Step] = {
                "sort + searchsorted": functools.partial(build, reference, training)
            }
            yield Row(work, step, functools.partial(build, myop, training), baselines, 0, tolerance=0)

    sweep = sweeps.whole()[0]
    points = sweep.repeat(math.ceil(scale), 1)[: scaled(len(sweep), scale)].to(device)
    settings = KITTI_VOXEL, KITTI, 4, 40_000, 5
    voxelizer = drop_in.utils.PointToVoxel(*settings)
    baselines = {"unique + sort": functools.partial(eager.padded_voxels, points, *settings)}
    if _spconv(device):
        theirs = importlib.import_module("spconv.pytorch.utils").PointToVoxel(*settings)
        baselines["spconv"] = lambda: theirs(points)[0]
    yield Row("PointToVoxel, one sweep", "forward", lambda: voxelizer(points)[0], baselines, 0, tolerance=0)


def _network_steps(model: nn.Module, sites: Sites, features: Tensor) -> dict[str, Step]:
    def infer() -> Tensor:
        with torch.no_grad():
            return model(drop_in.SparseConvTensor(features, *sites.grid)).features

    def train() -> Tensor:
        out = model(drop_in.SparseConvTensor(features, *sites.grid)).features
        out.backward(out.detach())
        model.zero_grad()
        return out.detach()

    return {"inference": infer, "training": train}


def _as_cuda_graph(model: nn.Module, sites: Sites, features: Tensor) -> Step:
    """Fused, with room for a tenth more sites than it meets."""
    fused = myop.nn.fuse_for_inference(model)
    infer = _network_steps(fused, sites, features)["inference"]
    strided = [layer for layer in fused.modules() if isinstance(layer, drop_in.SparseConv3d)]
    hooks = [
        layer.register_forward_hook(
            lambda layer, _, out: setattr(layer, "capacity", len(out.indices) * 11 // 10)
        )
        for layer in strided
    ]
    rows = len(infer())
    for hook in hooks:
        hook.remove()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = infer()[:rows]

    def replay(weights: nn.Module = fused) -> Tensor:  # the graph does not keep them alive
        graph.replay()
        return out

    return replay


def _network_rows(
    name: str, make: Callable[[ModuleType], nn.Module], sites: Sites, precision: str
) -> Iterator[Row]:
    dtype = torch.float16 if precision == "float16" else torch.float32
    features = sites.features.to(dtype)
    model = make(drop_in).to(features.device, dtype)

    def row(step: str, ours: Step, same: Step) -> Row:
        ours, theirs = (
            _in_precision(each, precision == "TF32") for each in (ours, eager.on_plain_pytorch(same))
        )
        return Row(
            f"{name}, {precision}", step, ours, {"plain PyTorch": theirs}, 0, tolerance=0.15, wall=True
        )

    steps = _network_steps(model, sites, features)
    steps["inference"]()  # for the BatchNorms' statistics, without which the features fade to nothing
    model.eval()
    yield row("inference", steps["inference"], steps["inference"])
    if name == "SECOND" and precision == "float16":
        yield row("fused CUDA graph", _as_cuda_graph(model, sites, features), steps["inference"])
    model.train()
    yield row("training", steps["training"], steps["training"])


def rows(device: torch.device, scale: float) -> Iterator[Row]:
    if not sweeps.are_there("sparse"):
        return
    on_gpu = device.type == "cuda"
    yield from _map_rows(device, scale)
    for precision in ("float16", "TF32", "float32") if on_gpu else ("float32",):
        for side, channels in LAYERS[:: 2 if on_gpu and precision == "float32" else 1]:
            yield from _layer_rows(f"{side} m", _whole_sweeps(side).on(device, scale), channels, precision)
    if on_gpu:
        yield from _layer_rows("sphere", _sphere().on(device, scale), 128, "float16")
    ahead = _mean_points(sweeps.whole(), KITTI_VOXEL, KITTI, [0, 1, 2, 3], [41, 1600, 1408])
    for precision in ("float16", "TF32") if on_gpu else ("float32",):
        yield from _network_rows("SECOND", sparse_networks.second, ahead.on(device, scale), precision)
        if on_gpu:
            yield from _network_rows(
                "U-Net", sparse_networks.UNet, _whole_sweeps(0.05).on(device, scale), precision
            )
