"""The portable forms of the point-cloud operators. The searches measure every pair."""

import math

import torch
from torch import Tensor

from myop._onnx.common import count_up, finite_rows, padded, rows_at, segment_of_each, widened, working_type


def _usable(points: Tensor, lengths: Tensor | None) -> Tensor:
    finite = finite_rows(points)
    return finite if lengths is None else finite & (count_up(points, 1) < lengths[:, None])


def _in_each_cloud(points: Tensor, offsets: Tensor) -> Tensor:
    rows = count_up(points)
    return (rows >= offsets[:-1, None]) & (rows < offsets[1:, None])


def _searched(
    points: Tensor,
    queries: Tensor,
    lengths: Tensor | None,
    offsets: Tensor | None,
    query_offsets: Tensor | None,
) -> Tensor:
    """Which points each query may find."""
    usable = _usable(points, lengths).unsqueeze(-2)
    if offsets is None or query_offsets is None:
        return usable
    clouds = segment_of_each(query_offsets.long(), queries.shape[0])
    return usable & (segment_of_each(offsets.long(), points.shape[0]) == clouds[:, None])


def _distance2(first: list[Tensor], second: list[Tensor]) -> Tensor:
    x, y, z = (a - b for a, b in zip(first, second, strict=True))
    return (x * x + y * y) + z * z


def _all_distances(points: Tensor, queries: Tensor) -> Tensor:
    return _distance2(
        [axis.unsqueeze(-2) for axis in points.unbind(-1)], [axis[..., None] for axis in queries.unbind(-1)]
    )


def _unfinished(step: Tensor, nearest: Tensor, picks: Tensor, count: Tensor, *constants: Tensor) -> Tensor:
    return step < count


def _pick_next(
    step: Tensor, nearest: Tensor, picks: Tensor, count: Tensor, slots: Tensor, *axes: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    distance, pick = nearest.max(1, keepdim=True)
    nearest = nearest.minimum(_distance2(list(axes), [axis.gather(1, pick) for axis in axes]))
    return step + 1, nearest.scatter(1, pick, -1), torch.where((slots == step) & (distance >= 0), pick, picks)


def _sample(points: Tensor, usable: Tensor, count: int, steps: Tensor) -> Tensor:
    # One more point, which is never usable, leaves an empty cloud something to take the maximum of.
    nearest = padded(points.new_full(usable.shape, math.inf).where(usable, -1), 0, 1, -1)
    axes = [padded(axis.where(usable, 0), 0, 1) for axis in points.unbind(-1)]
    slots = torch.arange(count, device=points.device)
    state = slots.new_zeros(()), nearest, slots.new_full((usable.shape[0], count), -1)
    return torch.ops.higher_order.while_loop(_unfinished, _pick_next, state, (steps, slots, *axes))[2]


def farthest_point_sample(
    points: Tensor, count: int, lengths: Tensor | None, offsets: Tensor | None, sample_offsets: Tensor | None
) -> Tensor:
    (points,) = widened(points)
    usable = _usable(points, lengths)
    if offsets is None or sample_offsets is None:
        steps = points.new_full((), count, dtype=torch.int64)
        return (
            _sample(points, usable, count, steps)
            if points.dim() == 3
            else _sample(points, usable[None], count, steps)[0]
        )
    starts = sample_offsets.long()
    picks = _sample(
        points, usable & _in_each_cloud(points, offsets), count, padded(starts, 1, 0).diff().amax(0)
    )
    clouds = segment_of_each(starts, count)
    return picks[clouds, count_up(clouds) - starts.index_select(0, clouds)]


def knn(
    points: Tensor,
    queries: Tensor,
    k: int,
    lengths: Tensor | None,
    offsets: Tensor | None,
    query_offsets: Tensor | None,
) -> tuple[Tensor, Tensor]:
    points, queries = widened(points, queries)
    allowed = _searched(points, queries, lengths, offsets, query_offsets) & finite_rows(queries)[..., None]
    # A distance that overflows still ranks before a missing point.
    most = points.new_full((), torch.finfo(torch.float32).max)
    ranks = _all_distances(points, queries).minimum(most).where(allowed, math.inf)
    distances, index = padded(ranks, 0, k, math.inf).topk(k, largest=False)
    return distances.masked_fill(distances == most, math.inf), index.masked_fill(distances.isinf(), -1)


def ball_query(
    points: Tensor,
    queries: Tensor,
    radius: float,
    k: int,
    lengths: Tensor | None,
    offsets: Tensor | None,
    query_offsets: Tensor | None,
) -> Tensor:
    points, queries = widened(points, queries)
    reach = points.new_full((), radius)
    inside = _searched(points, queries, lengths, offsets, query_offsets) & (
        _all_distances(points, queries) < reach * reach
    )
    found, index = padded(inside.float(), 0, k).topk(k)
    return index.masked_fill(found == 0, -1)


def group_points(features: Tensor, index: Tensor) -> Tensor:
    if index.dim() == 2:
        return group_points(features[None], index[None])[0]
    # Each cloud starts with a row of zeros, for the index -1.
    zeros = features.new_zeros(features.shape[0], 1, features.shape[2])
    starts = count_up(features) * (features.shape[1] + 1) + 1
    return rows_at(torch.cat([zeros, features], 1).flatten(0, 1), index.long() + starts[:, None, None])


def interpolate_points(features: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    weights = weights.to(working_type(features)).masked_fill(index < 0, 0)
    return (group_points(features, index) * weights[..., None]).sum(-2).to(features.dtype)
