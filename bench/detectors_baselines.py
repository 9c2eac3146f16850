"""The ragged and detector operators in the fastest eager PyTorch that we know of."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from bench import points_baselines as padded
from bench.boxes_baselines import local_points


def _flat(parts: Sequence[Tensor], clouds: Sequence[Tensor]) -> Tensor:
    starts = itertools.accumulate(map(len, clouds), initial=0)
    return torch.cat([part.where(part < 0, part + start) for part, start in zip(parts, starts, strict=False)])


def farthest_points(clouds: Sequence[Tensor], counts: list[int]) -> Tensor:
    """Padding with copies of a first point saves steps, which pays unless a CPU must measure much of it."""
    size = max(map(len, clouds))
    if clouds[0].is_cuda or size * len(clouds) < 2 * sum(map(len, clouds)):
        batch = torch.stack([torch.cat([cloud, cloud[:1].expand(size - len(cloud), 3)]) for cloud in clouds])
        picks = [
            row[:count] for row, count in zip(padded.farthest_points(batch, max(counts)), counts, strict=True)
        ]
    else:
        picks = [
            padded.farthest_points(cloud[None], count)[0] for cloud, count in zip(clouds, counts, strict=True)
        ]
    return _flat(picks, clouds)


def nearest_distances(clouds: Sequence[Tensor], k: int) -> Tensor:
    return torch.cat([padded.nearest_distances(cloud[None], cloud[None], k)[0] for cloud in clouds])


def balls(clouds: Sequence[Tensor], centres: Sequence[Tensor], radius: float, k: int) -> Tensor:
    pairs = zip(clouds, centres, strict=True)
    return _flat([padded.balls(cloud[None], queries[None], radius, k)[0] for cloud, queries in pairs], clouds)


def chamfer_distance(a: Tensor, b: Tensor) -> Tensor:
    def one_way(queries: Tensor, points: Tensor) -> Tensor:
        nearest = torch.cat(
            [part.min(2).indices for part in padded.distances(points.detach(), queries.detach())], 1
        )
        return (queries - points.gather(1, nearest[..., None].expand(-1, -1, 3))).square().sum(2).mean(1)

    return one_way(a, b) + one_way(b, a)


def means(values: Tensor, segments: Tensor, count: int) -> Tensor:
    sizes = values.new_zeros(count).index_add_(0, segments, values.new_ones(len(values)))
    return values.new_zeros(count, values.shape[1]).index_add_(0, segments, values) / sizes[:, None]


def maxima(values: Tensor, segments: Tensor, count: int) -> Tensor:
    spread = segments[:, None].expand_as(values)
    return values.new_zeros(count, values.shape[1]).scatter_reduce_(
        0, spread, values, "amax", include_self=False
    )


def roiaware_max(points: Tensor, features: Tensor, boxes: Tensor, cells: list[int]) -> Tensor:
    """Only the cells with points are reduced, since scatter_reduce's backward passes over all its rows."""
    local = torch.cat(list(local_points(points[None], boxes[None])), 1)[0]
    box, point = (local.abs().amax(1) <= 1).nonzero().unbind(1)
    counts = box.new_tensor(cells)
    x, y, z = ((local[box, :, point] + 1) / 2 * counts).long().minimum(counts - 1).unbind(1)
    used, segments = (((box * cells[0] + x) * cells[1] + y) * cells[2] + z).unique(return_inverse=True)
    out = features.new_zeros(len(boxes) * math.prod(cells), features.shape[1])
    out.index_put_((used,), maxima(features.index_select(0, point), segments, len(used)))
    return out.view(len(boxes), *cells, -1)


def voxel_query(
    points: Tensor, table: Tensor, queries: Tensor, cells: Tensor, reach: list[int], radius: float, k: int
) -> Tensor:
    """Each window is a view of the padded table, and only its occupied cells are measured."""
    windows = torch.nn.functional.pad(
        table, [2 * far + 1 for far in reversed(reach) for _ in range(2)], value=-1
    )
    for axis, far in enumerate(reach):
        windows = windows.unfold(1 + axis, 2 * far + 1, 1)
    firsts = (cells + cells.new_tensor([0, *(far + 1 for far in reach)])).clamp(min=0)
    rows = windows[firsts.minimum(cells.new_tensor(windows.shape[:4]) - 1).unbind(1)].flatten(1)
    query, slot = (rows >= 0).nonzero().unbind(1)
    found = rows[query, slot]
    near = (points[found] - queries[query]).square().sum(1) <= radius**2
    return padded.first_of_each(query[near], found[near].long(), len(queries), k)
