import math

import torch
from torch import Tensor


def _usable(points: Tensor, lengths: Tensor | None) -> Tensor:
    finite = points.isfinite().all(-1)
    if lengths is None:
        return finite
    return finite & (torch.arange(points.shape[1], device=points.device) < lengths[:, None])


def _distance2(a: Tensor, b: Tensor) -> Tensor:
    x, y, z = ((a[..., axis] - b[..., axis]).square() for axis in range(3))
    return (x + y) + z


def _first(order: Tensor, k: int) -> Tensor:
    return torch.nn.functional.pad(order[..., :k], (0, max(k - order.shape[-1], 0)), value=-1)


def farthest_point_sample(points: Tensor, count: int, lengths: Tensor | None = None) -> Tensor:
    points = points.detach()
    picks = torch.full((len(points), count), -1, device=points.device)
    clouds = torch.arange(len(points), device=points.device)
    nearest = torch.where(_usable(points, lengths), math.inf, -1).to(points.dtype)
    for step in range(min(count, points.shape[1])):
        distance, pick = nearest.max(1)
        picks[:, step] = torch.where(distance >= 0, pick, -1)
        nearest = nearest.fmin(_distance2(points, points[clouds, pick, None]))
        nearest[clouds, pick] = -1
    return picks


def knn(points: Tensor, queries: Tensor, k: int, lengths: Tensor | None = None) -> tuple[Tensor, Tensor]:
    allowed = _usable(points, lengths)[:, None] & queries.isfinite().all(-1)[..., None]
    pairs = torch.where(allowed, _distance2(points.detach()[:, None], queries.detach()[:, :, None]), math.nan)
    distances, order = pairs.sort(stable=True)
    index = _first(torch.where(distances.isnan(), -1, order), k)
    centres = torch.where(index[..., None] >= 0, queries[:, :, None], 0)
    return torch.where(index >= 0, _distance2(group_points(points, index), centres), math.inf), index


def ball_query(
    points: Tensor, queries: Tensor, radius: float, k: int, lengths: Tensor | None = None
) -> Tensor:
    distances = _distance2(points[:, None], queries[:, :, None])
    inside = _usable(points, lengths)[:, None] & (distances < distances.new_tensor(radius).square())
    return first_true(inside, k)


def first_true(mask: Tensor, k: int) -> Tensor:
    """The first k positions along the last axis at which the mask holds, padded with -1."""
    holds, order = mask.sort(descending=True, stable=True)
    return _first(torch.where(holds, order, -1), k)


def group_points(features: Tensor, index: Tensor) -> Tensor:
    ending_in_zeros = torch.nn.functional.pad(features, (0, 0, 0, 1))
    return ending_in_zeros[torch.arange(len(features), device=index.device)[:, None, None], index]


def interpolate_points(features: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    return (group_points(features, index) * torch.where(index >= 0, weights, 0)[..., None]).sum(2)
