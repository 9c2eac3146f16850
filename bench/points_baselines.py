"""The point-cloud operators in the fastest eager PyTorch that we know of."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor


def farthest_points(points: Tensor, count: int) -> Tensor:
    axes = points.permute(2, 0, 1).contiguous()
    nearest = torch.full_like(axes[0], math.inf)
    picks = [torch.zeros(len(points), 1, dtype=torch.int64, device=points.device)]
    for _ in range(count - 1):
        x, y, z = (axes - axes.gather(2, picks[-1].expand(3, -1, -1))).square_()
        torch.minimum(nearest, x.add_(y).add_(z), out=nearest)
        picks.append(nearest.max(1, keepdim=True).indices)
    return torch.cat(picks, 1)


def distances(points: Tensor, queries: Tensor) -> Iterator[Tensor]:
    """Squared, by the matmul that cdist uses, for as many queries at a time as suits the device."""
    pairs = 1 << (29 if points.is_cuda else 21)
    right = torch.cat(
        [points, points.square().sum(2, True), torch.ones_like(points[..., :1])], 2
    ).mT.contiguous()
    left = torch.cat([-2 * queries, torch.ones_like(queries[..., :1]), queries.square().sum(2, True)], 2)
    parts = left.split(max(pairs // (len(points) * points.shape[1]), 1), 1)
    # One buffer serves every part. New ones would scatter small results among them, and fill the heap.
    buffer = points.new_empty(parts[0].shape[:2].numel() * points.shape[1])
    for part in parts:
        size = (*part.shape[:2], points.shape[1])
        yield torch.bmm(part, right, out=buffer[: math.prod(size)].view(size))


def nearest_distances(points: Tensor, queries: Tensor, k: int) -> Tensor:
    return torch.cat([part.topk(k, largest=False).values for part in distances(points, queries)], 1)


def first_of_each(rows: Tensor, values: Tensor, count: int, k: int) -> Tensor:
    """The first k values of each row, padded with -1. ``rows`` is sorted."""
    starts = torch.searchsorted(rows.contiguous(), torch.arange(count + 1, device=rows.device))
    places = starts[:-1, None] + torch.arange(k, device=rows.device)
    if len(values) == 0:
        return places.fill_(-1)
    return torch.where(places < starts[1:, None], values[places.clamp(max=len(values) - 1)], -1)


def first_hits(mask: Tensor, k: int) -> Tensor:
    """The first k positions along the last axis at which the mask holds, padded with -1."""
    rows = mask.flatten(0, -2)
    row, column = rows.nonzero().unbind(1)
    return first_of_each(row, column, len(rows), k).view(*mask.shape[:-1], k)


def balls(points: Tensor, queries: Tensor, radius: float, k: int) -> Tensor:
    return torch.cat([first_hits(part < radius**2, k) for part in distances(points, queries)], 1)


def through_all_clouds(index: Tensor, size: int) -> Tensor:
    return index + size * torch.arange(len(index), device=index.device)[:, None, None]
