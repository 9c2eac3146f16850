"""Ragged batches, and the steps of LiDAR detectors."""

import functools
import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import myop
from bench import detectors_baselines as eager
from bench import sweeps
from bench.boxes import proposals
from bench.rows import Row, every_gradient, forward, scaled, scaled_batch

LARGE_CLOUDS = [115_000, 60_000, 20_000, 5000]
RADIUS = 0.4
NEIGHBOURS = 16
CELLS = [12, 12, 12]


def _offsets(sizes: list[int], device: torch.device) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(sizes)], device=device)


def _repeated(sizes: list[int], scale: float) -> list[int]:
    """A larger job has more clouds, and a smaller one smaller clouds."""
    times, rest = scaled_batch(1, scale)
    return [scaled(size, rest) for size in sizes] * times


def _ragged_rows(name: str, sizes: list[int], device: torch.device) -> Iterator[Row]:
    points = torch.cat(sweeps.ragged(sizes)).to(device)
    counts = [max(size // 4, 1) for size in sizes]
    offsets, sample_offsets = _offsets(sizes, device), _offsets(counts, device)
    sample = functools.partial(myop.farthest_point_sample, points, sum(counts), None, offsets, sample_offsets)
    centres = points[sample()]
    clouds, groups = points.split(sizes), centres.split(counts)
    row = functools.partial(Row, step="forward", min_bytes=0)
    yield row(
        f"farthest_point_sample, {name}",
        ours=sample,
        baselines={"loop": lambda: eager.farthest_points(clouds, counts)},
    )
    yield row(
        f"knn {NEIGHBOURS}, {name}",
        ours=lambda: myop.knn(points, points, NEIGHBOURS, None, offsets, offsets)[0],
        baselines={"matmul + topk": lambda: eager.nearest_distances(clouds, NEIGHBOURS)},
        tolerance=1e-2,
    )
    yield row(
        f"ball_query, {name}",
        ours=lambda: myop.ball_query(points, centres, RADIUS, NEIGHBOURS, None, offsets, sample_offsets),
        baselines={"matmul + nonzero": lambda: eager.balls(clouds, groups, RADIUS, NEIGHBOURS)},
        tolerance=0.1,
    )


def _both_steps(
    work: str,
    ours: Callable[..., Tensor],
    name: str,
    theirs: Callable[..., Tensor],
    inputs: list[Tensor],
    moved: int = 0,
    tolerance: float = 1e-4,
) -> Iterator[Row]:
    grad = torch.randn_like(ours(*inputs))
    row = functools.partial(Row, work, tolerance=tolerance)
    yield row("forward", forward(ours, *inputs), {name: forward(theirs, *inputs)}, moved)
    yield row(
        "forward + backward",
        every_gradient(ours, inputs, grad),
        {name: every_gradient(theirs, inputs, grad)},
        2 * moved,
    )


def _chamfer_rows(batch: int, size: int, device: torch.device) -> Iterator[Row]:
    target = sweeps.clouds(batch, size).to(device)
    guess = torch.normal(target[:, torch.randperm(size)], 0.1)
    work = f"chamfer_distance {batch} x {size:,}"
    return _both_steps(
        work, myop.chamfer_distance, "matmul + argmin", eager.chamfer_distance, [guess, target], tolerance=0.1
    )


def _roiaware_rows(count: int, device: torch.device) -> Iterator[Row]:
    points, boxes = sweeps.clouds(1, 16_384)[0].to(device), proposals(count, device)[0]
    return _both_steps(
        f"roiaware_pool3d 16,384 x 128, {count} boxes",
        lambda features: myop.roiaware_pool3d(points, features, boxes, CELLS),
        "matmul + scatter_reduce",
        lambda features: eager.roiaware_max(points, features, boxes, CELLS),
        [torch.randn(16_384, 128, device=device)],
        moved=count * CELLS[0] ** 3 * 128 * 4,
        tolerance=0.1,
    )


def _voxels(
    size: list[float], bounds: list[float], device: torch.device, scale: float = 1
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    clouds = [sweep[:, :3] for sweep in sweeps.whole()]
    sizes = _repeated([len(cloud) for cloud in clouds], scale)
    points = torch.cat([cloud[:size] for cloud, size in zip(itertools.cycle(clouds), sizes)]).to(device)
    inside = (myop.voxelize(points, size, bounds)[1] >= 0).split(sizes)
    return myop.voxelize(
        points[torch.cat(inside)], size, bounds, _offsets([int(mask.sum()) for mask in inside], device)
    )


def _voxel_query_row(count: int, device: torch.device) -> Row:
    """Voxel R-CNN's finest level: a grid of 6^3 queries in each box, half of them in each sweep."""
    size, low = [0.1, 0.1, 0.2], [-51.2, -51.2, -3]
    cells = _voxels(size, [*low, 51.2, 51.2, 1], device)[0].unique(dim=0)
    table = torch.full((2, 20, 1024, 1024), -1, dtype=torch.int32, device=device)
    table[cells.unbind(1)] = torch.arange(len(cells), dtype=torch.int32, device=device)
    boxes, axis = proposals(count, device)[0][:, None], (torch.arange(6, device=device) + 0.5) / 6 - 0.5
    grid = torch.cartesian_prod(axis, axis, axis) * boxes[..., 3:6]
    turned = torch.complex(grid[..., 0], grid[..., 1]) * (1j * boxes[..., 6]).exp()
    queries = (torch.cat([torch.view_as_real(turned), grid[..., 2:]], 2) + boxes[..., :3]).flatten(0, 1)
    sides, corner = queries.new_tensor(size), queries.new_tensor(low)
    clouds = 2 * torch.arange(len(queries), device=device)[:, None] // len(queries)
    query_cells = torch.cat([clouds, ((queries - corner) / sides).floor().long().flip(1)], 1).int()
    arguments = (
        (cells[:, 1:].flip(1) + 0.5) * sides + corner,
        table,
        queries,
        query_cells,
        [4, 4, 4],
        RADIUS,
        NEIGHBOURS,
    )
    return Row(
        f"voxel_query {len(queries):,} x 9^3 cells",
        "forward",
        lambda: myop.voxel_query(*arguments),
        {"gather + nonzero": lambda: eager.voxel_query(*arguments)},
        min_bytes=0,
        tolerance=0.01,
    )


def _pillar_rows(device: torch.device, scale: float) -> Iterator[Row]:
    indices, pillars, order, offsets = _voxels(
        [0.32, 0.32, 200], [-74.88, -74.88, -100, 74.88, 74.88, 100], device, scale
    )
    features = torch.randn(len(pillars), 64, device=device)
    for reduce, name, theirs in [("mean", "index_add", eager.means), ("max", "scatter_reduce", eager.maxima)]:
        yield from _both_steps(
            f"segment_reduce, {reduce} of {len(pillars):,} x 64 in pillars",
            functools.partial(myop.segment_reduce, offsets=offsets, reduce=reduce, order=order),
            name,
            functools.partial(theirs, segments=pillars, count=len(indices)),
            [features],
            moved=features.nbytes + len(indices) * 64 * 4,
            tolerance=1e-3,  # equal maxima share scatter_reduce's gradient
        )


def rows(device: torch.device, scale: float) -> Iterator[Row]:
    if not sweeps.are_there("detectors"):
        return
    yield from _ragged_rows("four large clouds", _repeated(LARGE_CLOUDS, scale), device)
    small = torch.randint(1000, 3001, (64,), generator=torch.Generator().manual_seed(0)).tolist()
    yield from _ragged_rows("64 small clouds", _repeated(small, scale), device)
    for clouds, size in [(32, 2048), (1, 100_000)]:
        batch, rest = scaled_batch(clouds, scale)
        yield from _chamfer_rows(batch, scaled(size, rest), device)
    yield from _roiaware_rows(scaled(128, scale), device)
    yield _voxel_query_row(scaled(256, scale), device)
    yield from _pillar_rows(device, scale)
