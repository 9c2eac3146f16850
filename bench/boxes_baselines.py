"""The box operators in the fastest eager PyTorch that we know of."""

from collections.abc import Iterator

import torch
from torch import Tensor

from bench.points_baselines import first_hits, through_all_clouds


def local_points(points: Tensor, boxes: Tensor) -> Iterator[Tensor]:
    """One matmul takes the points to the frames in which some boxes are the cube [-1, 1]^3."""
    cos, sin = boxes[..., 6].cos(), boxes[..., 6].sin()
    zero = torch.zeros_like(cos)
    turn = torch.stack([cos, sin, zero, -sin, cos, zero, zero, zero, zero + 1], -1).unflatten(-1, (3, 3))
    frames = torch.cat([turn, -turn @ boxes[..., :3, None]], -1) * (2 / boxes[..., 3:6, None])
    columns = torch.cat([points, torch.ones_like(points[..., :1])], 2).mT.contiguous()
    for part in frames.split(boxes.shape[1] if points.is_cuda else 4, 1):
        yield (part.flatten(1, 2) @ columns).unflatten(1, (-1, 3))


def inside(points: Tensor, boxes: Tensor) -> Tensor:
    return torch.cat([part.abs_().amax(2) <= 1 for part in local_points(points, boxes)], 1)


def pool(points: Tensor, features: Tensor, boxes: Tensor, samples: int) -> Tensor:
    first = first_hits(inside(points, boxes), samples)
    turns = torch.arange(samples, device=points.device) % (first >= 0).sum(2, keepdim=True).clamp(min=1)
    rows = torch.nn.functional.pad(torch.cat([points, features], 2), (0, 0, 1, 0))
    index = through_all_clouds(first.gather(2, turns) + 1, rows.shape[1])
    return rows.flatten(0, 1).index_select(0, index.flatten()).view(*index.shape, -1)


def _aligned_iou(a: Tensor, b: Tensor) -> Tensor:
    """Of boxes [7, P], by the kernels' own method, which unlike clipping needs no sort."""
    cos, sin = a[6].cos(), a[6].sin()
    turn_cos, turn_sin = (b[6] - a[6]).cos(), (b[6] - a[6]).sin()
    dx, dy = 2 * (b[:2] - a[:2])
    along = a.new_tensor([[-1], [1], [1], [-1], [-1]]) * b[3]
    across = a.new_tensor([[-1], [-1], [1], [1], [-1]]) * b[4]
    x = (dx * cos + dy * sin + along * turn_cos - across * turn_sin) / a[3]
    y = (dy * cos - dx * sin + along * turn_sin + across * turn_cos) / a[4]
    run, rise, clamped = x.diff(dim=0), y.diff(dim=0).abs() + 1e-12, y.clamp(-1, 1)
    start = x[:-1] + run * ((clamped[:-1] - y[:-1]).abs() / rise).clamp(max=1)
    end = x[1:] - run * ((clamped[1:] - y[1:]).abs() / rise).clamp(max=1)
    low, high = start.minimum(end), start.maximum(end)
    middle = (low.clamp(-1, 1) + high.clamp(-1, 1)) / 2
    outside = (high - low.clamp(min=1)).relu() * (1 - middle) - (high.clamp(max=-1) - low).relu() * (
        1 + middle
    )
    covered = (clamped.diff(dim=0) * (middle + outside / (high - low + 1e-12))).sum(0) / 4
    return covered / (1 + b[3] * b[4] / (a[3] * a[4]) - covered)


def _outlines(boxes: Tensor) -> tuple[Tensor, Tensor]:
    cos, sin = boxes[:, 6].cos().abs(), boxes[:, 6].sin().abs()
    reach = torch.stack([cos * boxes[:, 3] + sin * boxes[:, 4], sin * boxes[:, 3] + cos * boxes[:, 4]]) / 2
    return (boxes.T[:2] - reach).contiguous(), (boxes.T[:2] + reach).contiguous()


def iou_bev(a: Tensor, b: Tensor) -> Tensor:
    """Only pairs whose axis-aligned bounds meet are computed."""
    (low_a, high_a), (low_b, high_b) = _outlines(a.detach()), _outlines(b.detach())
    near = (low_a[..., None] <= high_b[:, None]) & (high_a[..., None] >= low_b[:, None])
    row, column = (near[0] & near[1]).nonzero().unbind(1)
    pairs = _aligned_iou(a.index_select(0, row).T.contiguous(), b.index_select(0, column).T.contiguous())
    return a.new_zeros(len(a), len(b)).index_put_((row, column), pairs)


def nms_bev(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    """In rounds, as the CUDA kernel does it."""
    members = 2048 if boxes.is_cuda else 256
    left = scores.argsort(descending=True, stable=True)
    kept = []
    while len(left):
        first, left = left[:members], left[members:]
        removes = (iou_bev(boxes[first], boxes[first]) > threshold).triu(1)
        stays = ~removes.any(0)
        while not torch.equal(stays, settled := ~removes[stays].any(0)):
            stays = settled
        kept.append(first[stays])
        left = left[iou_bev(boxes[kept[-1]], boxes[left]).amax(0) <= threshold]
    return torch.cat(kept)
