"""Sampling, searching and gathering in LiDAR sweeps."""

import functools
import itertools
from collections.abc import Callable, Iterator
from types import ModuleType

import torch
from torch import Tensor

import myop
from bench import points_baselines as eager
from bench import sweeps
from bench.rows import Row, every_gradient, forward, scaled, scaled_batch
from myop import reference

# Clouds, their points, and the points sampled from each.
SIZES = [(32, 1024, 512), (8, 16_384, 4096), (1, 115_000, 16_384)]
RADIUS = 0.5
BALL = 32


def _distances(points: Tensor, queries: Tensor, k: int) -> Tensor:
    return myop.knn(points, queries, k)[0]


def _centres(points: Tensor, count: int) -> Tensor:
    return myop.group_points(points, myop.farthest_point_sample(points, count)[..., None])[:, :, 0]


def _search_rows(points: Tensor, count: int) -> Iterator[Row]:
    sizes = f"{len(points)} x {points.shape[1]:,}, {count:,} centres"
    centres = _centres(points, count)
    yield Row(
        f"farthest_point_sample {sizes}",
        "forward",
        functools.partial(myop.farthest_point_sample, points, count),
        {"loop": functools.partial(eager.farthest_points, points, count)},
        min_bytes=0,
    )
    # The matmul is not exact, and loses some points at the edge of a ball.
    yield Row(
        f"ball_query {sizes}",
        "forward",
        functools.partial(myop.ball_query, points, centres, RADIUS, BALL),
        {"matmul + nonzero": functools.partial(eager.balls, points, centres, RADIUS, BALL)},
        min_bytes=0,
        tolerance=0.1,
    )
    for k, among, queries in [(3, centres, points), (16, points, centres)]:
        yield Row(
            f"knn {k}, {sizes}",
            "forward",
            functools.partial(_distances, among, queries, k),
            {"matmul + topk": functools.partial(eager.nearest_distances, among, queries, k)},
            min_bytes=0,
            tolerance=1e-2,
        )


def _gather_rows(points: Tensor, count: int) -> Iterator[Row]:
    """The baselines are single calls, and are given their indices ready."""
    batch, size, _ = points.shape
    centres = _centres(points, count)
    neighbours = myop.knn(points, centres, 16)[1]
    flat_neighbours = eager.through_all_clouds(neighbours, size).flatten()
    nearest = myop.knn(centres, points, 3)[1]
    flat_nearest = eager.through_all_clouds(nearest, count).flatten(0, 1)

    def group(features: Tensor) -> Tensor:
        return myop.group_points(features, neighbours)

    def index_select(features: Tensor) -> Tensor:
        return features.flatten(0, 1).index_select(0, flat_neighbours).view(*neighbours.shape, -1)

    def interpolate(features: Tensor, weights: Tensor) -> Tensor:
        return myop.interpolate_points(features, nearest, weights)

    def embedding_bag(features: Tensor, weights: Tensor) -> Tensor:
        table, factors = features.flatten(0, 1), weights.flatten(0, 1)
        sums = torch.nn.functional.embedding_bag(flat_nearest, table, mode="sum", per_sample_weights=factors)
        return sums.view(batch, size, -1)

    random = functools.partial(torch.randn, device=points.device)
    jobs: list[tuple[str, Callable[..., Tensor], Callable[..., Tensor], list[Tensor]]] = [
        (f"group_points {batch} x {count:,} x 16 x 64", group, index_select, [random(batch, size, 64)]),
        (
            f"interpolate_points {batch} x {size:,} x 3 x 256",
            interpolate,
            embedding_bag,
            [random(batch, count, 256), random(batch, size, 3)],
        ),
    ]
    for work, ours, theirs, inputs in jobs:
        grad = torch.randn_like(forward(ours, *inputs)())
        moved = grad.nbytes + inputs[0].nbytes
        yield Row(work, "forward", forward(ours, *inputs), {theirs.__name__: forward(theirs, *inputs)}, moved)
        yield Row(
            work,
            "forward + backward",
            every_gradient(ours, inputs, grad),
            {theirs.__name__: every_gradient(theirs, inputs, grad)},
            2 * moved,
        )


def _million_rows(device: torch.device, scale: float) -> Iterator[Row]:
    """The baseline is myop itself on a tenth of the points, to show how its time grows."""
    batch, rest = scaled_batch(1, scale)
    sweep = sweeps.clouds(batch, scaled(100_000, rest)).to(device)
    dense = torch.normal(sweep.repeat(1, 10, 1), 0.02)
    few = slice(None, None, 20_000)
    searches: dict[str, Callable[[ModuleType, Tensor, Tensor], Tensor]] = {
        "knn 16,": lambda module, points, queries: module.knn(points, queries, 16)[1],
        "ball_query": lambda module, points, queries: module.ball_query(points, queries, RADIUS, BALL),
    }

    def row(name: str, search: Callable[[ModuleType, Tensor, Tensor], Tensor]) -> Row:
        return Row(
            f"{name} {dense.shape[1]:,} among themselves",
            "forward",
            lambda: search(myop, dense, dense)[:, few],
            {f"{sweep.shape[1]:,}": lambda: search(myop, sweep, sweep)},
            min_bytes=0,
            expected=lambda: search(reference, dense, dense[:, few]),
            tolerance=0,
        )

    return itertools.starmap(row, searches.items())


def _cloud_and_count(
    batch: int, size: int, count: int, device: torch.device, scale: float
) -> tuple[Tensor, int]:
    batch, rest = scaled_batch(batch, scale)
    return sweeps.clouds(batch, scaled(size, rest)).to(device), scaled(count, rest)


def rows(device: torch.device, scale: float) -> Iterator[Row]:
    if not sweeps.are_there("points"):
        return
    for sizes in SIZES:
        yield from _search_rows(*_cloud_and_count(*sizes, device, scale))
    yield from _million_rows(device, scale)
    yield from _gather_rows(*_cloud_and_count(*SIZES[1], device, scale))
