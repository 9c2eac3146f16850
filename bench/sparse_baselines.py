"""Sparse convolution and voxels without myop's kernels."""

import contextlib
from collections.abc import Callable
from types import ModuleType
from unittest import mock

import torch
from torch import Tensor

from bench.rows import Step
from myop import reference


def convolution(neighbors: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    """A submanifold layer with its pairs ready. The centre tap is a plain matmul."""
    centre = neighbors.shape[1] // 2
    pairs = {
        tap: ((column >= 0).nonzero()[:, 0], column[column >= 0].long())
        for tap, column in enumerate(neighbors.T)
        if tap != centre
    }
    sources = torch.cat([inputs for _, inputs in pairs.values()])
    counts = [len(inputs) for _, inputs in pairs.values()]

    def layer(features: Tensor, weight: Tensor) -> Tensor:
        filters = weight.flatten(1, -2).unbind(1)
        out = features @ filters[centre].T
        # One gather for all taps has one scatter as its gradient, but outgrows a CPU's caches.
        if features.requires_grad or features.is_cuda:
            gathered = iter(features.index_select(0, sources).split(counts))
        else:
            gathered = (features.index_select(0, inputs) for _, inputs in pairs.values())
        for (tap, (outputs, _)), rows in zip(pairs.items(), gathered, strict=True):
            out.index_add_(0, outputs, rows @ filters[tap].T)
        return out

    return layer


def spconv_layer(
    spconv: ModuleType, features: Tensor, weight: Tensor, indices: Tensor, shape: list[int], batch_size: int
) -> Step:
    """With its map ready."""
    layer = (
        spconv.SubMConv3d(weight.shape[-1], len(weight), 3, bias=False, indice_key="key")
        .eval()
        .requires_grad_(False)
    )
    layer.weight.copy_(weight)
    mapped = layer(spconv.SparseConvTensor(features, indices, shape, batch_size)).replace_feature(features)
    return lambda: layer(mapped).features


def padded_voxels(
    points: Tensor, voxel_size: list[float], bounds: list[float], width: int, max_voxels: int, max_points: int
) -> Tensor:
    low, high, size = (points.new_tensor(values) for values in (bounds[:3], bounds[3:], voxel_size))
    grid, cells = ((high - low) / size).round().long(), ((points[:, :3] - low) / size).floor().long()
    inside = ((cells >= 0) & (cells < grid)).all(1).nonzero()[:, 0]
    x, y, z = cells[inside].T
    keys, order = ((z * grid[1] + y) * grid[0] + x).sort(stable=True)
    _, runs, counts = keys.unique_consecutive(return_inverse=True, return_counts=True)
    starts = counts.cumsum(0) - counts
    voxels, slots = (
        order[starts].argsort().argsort()[runs],
        torch.arange(len(keys), device=keys.device) - starts[runs],
    )
    kept = ((voxels < max_voxels) & (slots < max_points)).nonzero()[:, 0]
    out = points.new_zeros(min(len(counts), max_voxels), max_points, width)
    return out.index_put_((voxels[kept], slots[kept]), points[inside[order[kept]]])


def on_plain_pytorch(step: Step) -> Step:
    """The same step of a network, with myop.reference under the drop-in's layers."""
    users = {
        "myop.compat.spconv.pytorch.conv": "sparse_conv",
        "myop.compat.spconv.pytorch._layer": "submanifold_map",
        "myop.nn._sparse_base": "strided_map",
    }

    def run() -> Tensor:
        with contextlib.ExitStack() as stack:
            for module, name in users.items():
                stack.enter_context(mock.patch(f"{module}.{name}", getattr(reference, name)))
            return step()

    return run
