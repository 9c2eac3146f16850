"""Rows for window attention and the steps on pairs. Backward means every gradient."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import myop
from bench import attention_baselines as baselines
from bench import sweeps
from bench.attention_baselines import Attend
from bench.rows import Row, Step, every_gradient, forward
from bench.sweeps import Scene
from myop import reference


def _on_first_call(prepare: Callable[[], Attend]) -> Attend:
    """A baseline's indices are large, and not every run uses the baselines."""
    prepared = functools.cache(prepare)
    return lambda *inputs: prepared()(*inputs)


def _both_steps(
    work: str, ours: Attend, theirs: dict[str, Attend], inputs: list[Tensor], grad: Tensor
) -> Iterator[Row]:
    def steps(function: Attend, name: str = "") -> tuple[Step, Step]:
        *given, given_grad = (
            baselines.head_by_head(t) if name == "FlexAttention" else t for t in (*inputs, grad)
        )
        return forward(function, *given), every_gradient(function, given, given_grad)

    one_pass = sum(tensor.nbytes for tensor in inputs) + grad.nbytes
    for i, (step, passes) in enumerate([("forward", 1), ("forward + backward", 3)]):
        others = {name: steps(function, name)[i] for name, function in theirs.items()}
        # A distance within rounding of an edge may take either radial bin.
        yield Row(work, step, steps(ours)[i], others, passes * one_pass, tolerance=1e-3)


def with_tables(scene: Scene) -> tuple[Attend, list[Tensor]]:
    (order, offsets), bins, radius = scene.partition, scene.bins, scene.radius

    def attend(q: Tensor, k: Tensor, v: Tensor, table_q: Tensor, table_k: Tensor, table_v: Tensor) -> Tensor:
        return myop.window_attention(
            q, k, v, offsets, order, bins, table_q, table_k, table_v, radius, sweeps.RADIAL_STEP
        )

    return attend, [scene.features() for _ in "qkv"] + [scene.table() for _ in "qkv"]


def _rows_with_tables(scene: Scene) -> Iterator[Row]:
    attend, inputs = with_tables(scene)
    padded = _on_first_call(lambda: baselines.padded_with_tables(scene, len(inputs[-1])))
    yield from _both_steps(
        f"attention, tables, {scene.name}", attend, {"padded windows": padded}, inputs, scene.features()
    )


def _rows_in_bfloat16(scene: Scene) -> Iterator[Row]:
    """The tables stay float32, as under autocast."""
    attend, inputs = with_tables(scene)
    grad = scene.features()
    yield Row(
        f"attention, tables, {scene.name}, bfloat16",
        "forward + backward",
        every_gradient(attend, [*(t.bfloat16() for t in inputs[:3]), *inputs[3:]], grad.bfloat16()),
        {"float32": every_gradient(attend, inputs, grad)},
        6 * grad.nbytes,
    )


def _rows_of_the_layer(cubic: Scene, spherical: Scene) -> Iterator[Row]:
    channels = 2 * cubic.heads * cubic.head_size
    layer = myop.nn.SphereAttention(channels, 2 * cubic.heads, cubic.window_size, spherical.window_size)
    layer.to(cubic.xyz.device)
    feats, grad = torch.randn(2, len(cubic.xyz), channels, device=cubic.xyz.device)
    leaves = [feats.requires_grad_(), *layer.parameters()]

    def step_in(dtype: torch.dtype) -> Step:
        given_grad = grad.to(dtype)

        def step() -> Tensor:
            with torch.autocast("cuda", torch.bfloat16, enabled=dtype != torch.float32):
                out = layer(feats, cubic.xyz, cubic.batch)
            return torch.autograd.grad(out, leaves, given_grad)[0]

        return step

    yield Row(
        f"SphereAttention, {cubic.name.removesuffix(' cubic')}, bfloat16 autocast",
        "forward + backward",
        step_in(torch.bfloat16),
        {"float32": step_in(torch.float32)},
        0,
        tolerance=2e-2,
        wall=True,
    )


def _rows_without_tables(scene: Scene) -> Iterator[Row]:
    offsets = scene.partition[1]
    on_gpu = offsets.is_cuda
    name, prepare = ("FlexAttention", baselines.flex) if on_gpu else ("padded SDPA", baselines.padded_sdpa)
    *inputs, grad = (scene.features(torch.bfloat16 if on_gpu else torch.float32) for _ in range(4))
    yield from _both_steps(
        f"attention, plain, {scene.name}",
        lambda q, k, v: myop.window_attention(q, k, v, offsets),
        {name: _on_first_call(lambda: prepare(offsets))},
        inputs,
        grad,
    )


def _rows_on_pairs(scene: Scene) -> Iterator[Row]:
    order, offsets = scene.partition
    starts, _, queries, keys = myop.precompute_all(offsets.diff())
    inputs = with_tables(scene)[1]
    entries = baselines.table_entries(scene, len(inputs[-1]), order[queries], order[keys]).int()
    queries, keys = queries.int(), keys.int()

    def three_steps(steps: object) -> Attend:
        score, softmax, mix = (
            getattr(steps, name)
            for name in ("dot_prod_with_idx_all", "segment_softmax", "attention_step2_with_rel_pos_value")
        )
        return lambda q, k, v, table_q, table_k, table_v: mix(
            softmax(score(q, k, queries, keys, table_q, table_k, entries), starts),
            v,
            starts,
            keys,
            table_v,
            entries,
        )

    work = f"three steps on pairs, {scene.name}"
    yield from _both_steps(
        work, three_steps(myop), {"eager": three_steps(reference)}, inputs, scene.features()
    )


def _rows_of_geometry(scene: Scene) -> Iterator[Row]:
    xyz, batch, sides = scene.xyz, scene.batch, scene.window_size
    window_size, bin_size = xyz.new_tensor(sides), xyz.new_tensor(scene.bin_size)
    yield Row(
        f"window_partition, {scene.name}",
        "forward",
        lambda: myop.window_partition(xyz, batch, sides)[0],
        {"eager": lambda: baselines.partition(xyz, batch, window_size)[0]},
        xyz.nbytes + 3 * batch.nbytes,
        tolerance=0,
    )
    yield Row(
        f"window_bins, {scene.name}",
        "forward",
        lambda: scene.bins,
        {"eager": lambda: ((xyz - xyz.amin(0)) % window_size).div(bin_size, rounding_mode="floor").int()},
        2 * xyz.nbytes,
        tolerance=0,
    )


def rows(device: torch.device, scale: float) -> Iterator[Row]:
    if not sweeps.are_there("attention"):
        return
    scenes = [
        sweeps.scene(stage, spherical, device).scaled(scale)
        for stage in sweeps.HEADS
        for spherical in (False, True)
    ]
    for make_rows in (_rows_with_tables, _rows_without_tables):
        for scene in [*scenes, scenes[3].with_head_size(32), scenes[3].with_head_size(64)]:
            yield from make_rows(scene)
    if device.type == "cuda":
        for scene in scenes:
            yield from _rows_in_bfloat16(scene)
        for cubic, spherical in zip(scenes[::2], scenes[1::2], strict=True):
            yield from _rows_of_the_layer(cubic, spherical)
    yield from _rows_on_pairs(scenes[0])
    yield from _rows_of_geometry(scenes[0])
