import math
from collections.abc import Callable

import torch
from torch import Tensor

from myop.reference._points import first_true, group_points
from myop.reference._voxels import segment_reduce


def _valid(boxes: Tensor) -> Tensor:
    return boxes.isfinite().all(-1) & (boxes[..., 3:6] > 0).all(-1)


def _turned(x: Tensor, y: Tensor, angle: Tensor) -> tuple[Tensor, Tensor]:
    return x * angle.cos() - y * angle.sin(), x * angle.sin() + y * angle.cos()


def _local(points: Tensor, boxes: Tensor) -> Tensor:
    """Each point in the frame of each box, as [..., M, N, 3]."""
    offset = points[..., None, :, :] - boxes[..., None, :3]
    return torch.stack([*_turned(offset[..., 0], offset[..., 1], -boxes[..., 6:]), offset[..., 2]], -1)


def points_in_boxes(points: Tensor, boxes: Tensor, margin: float = 0.0) -> Tensor:
    inside = _local(points, boxes).abs() <= boxes[..., None, 3:6] / 2 + margin
    return inside.all(-1) & _valid(boxes)[..., None]


def first_box(points: Tensor, boxes: Tensor, margin: float = 0.0) -> Tensor:
    return first_true(points_in_boxes(points, boxes, margin).mT, 1).squeeze(2)


def roiaware_pool3d(
    points: Tensor,
    features: Tensor,
    boxes: Tensor,
    cells: list[int],
    reduce: str = "max",
    max_points: int | None = None,
) -> Tensor:
    points, boxes = points.detach(), boxes.detach()
    box, point = points_in_boxes(points, boxes).nonzero().unbind(1)
    sizes, counts = boxes[box, 3:6], box.new_tensor(cells)
    place = (_local(points[point, None], boxes[box, None])[:, 0, 0] + sizes / 2) / (sizes / counts)
    x, y, z = place.long().minimum(counts - 1).unbind(1)
    cell, order = (((box * cells[0] + x) * cells[1] + y) * cells[2] + z).sort(stable=True)
    if max_points is not None:
        early = torch.arange(len(cell), device=cell.device) - torch.searchsorted(cell, cell) < max_points
        cell, order = cell[early], order[early]
    offsets = torch.searchsorted(cell, torch.arange(len(boxes) * math.prod(cells) + 1, device=cell.device))
    return segment_reduce(features, offsets, reduce, point[order]).view(len(boxes), *cells, features.shape[1])


def roipool3d(
    points: Tensor, features: Tensor, boxes: Tensor, samples: int = 512, margin: float = 0.0
) -> tuple[Tensor, Tensor]:
    first = first_true(points_in_boxes(points, boxes, margin), samples)
    count = (first >= 0).sum(-1)
    index = first.gather(-1, torch.arange(samples, device=count.device) % count.clamp(min=1)[..., None])
    return group_points(torch.cat([points, features], -1), index), count


def _clipped(polygons: Tensor, axis: int, sign: int, reach: Tensor) -> Tensor:
    """Each convex polygon [P, V, 2], cut to sign * coordinate <= reach (Sutherland and Hodgman 1974).

    It has one more vertex, and repeats its first in the places that it does not need.
    """
    room = reach[:, None] - sign * polygons[..., axis]
    next_room = room.roll(-1, 1)
    crosses = (room >= 0) != (next_room >= 0)
    part = room / torch.where(crosses, room - next_room, 1)
    crossings = polygons + part[..., None] * (polygons.roll(-1, 1) - polygons)
    candidates = torch.stack([polygons, crossings], 2).flatten(1, 2)
    order = first_true(torch.stack([room >= 0, crosses], 2).flatten(1), polygons.shape[1] + 1)
    order = torch.where(order >= 0, order, order[:, :1].clamp(min=0))
    return candidates.gather(1, order[..., None].expand(-1, -1, 2))


def _common_area(a: Tensor, b: Tensor) -> Tensor:
    corners = a.new_tensor([[1, 1], [-1, 1], [-1, -1], [1, -1]]) * b[:, None, 3:5] / 2
    centre = torch.stack(_turned(b[:, :1] - a[:, :1], b[:, 1:2] - a[:, 1:2], -a[:, 6:]), -1)
    polygons = centre + torch.stack(_turned(corners[..., 0], corners[..., 1], b[:, 6:] - a[:, 6:]), -1)
    for axis in (0, 1):
        for sign in (1, -1):
            polygons = _clipped(polygons, axis, sign, a[:, 3 + axis] / 2)
    x, y = (polygons - polygons[:, :1]).unbind(-1)
    return (x * y.roll(-1, 1) - y * x.roll(-1, 1)).sum(1).clamp(min=0) / 2


def _iou(a: Tensor, b: Tensor, aligned: bool, bev: bool) -> Tensor:
    first, second = (a, b) if aligned else torch.broadcast_tensors(a[:, None], b)
    # Only boxes whose circumcircles meet are clipped.
    reach = (first[..., 3].hypot(first[..., 4]) + second[..., 3].hypot(second[..., 4])) / 2
    gap = (first[..., 0] - second[..., 0]).hypot(first[..., 1] - second[..., 1])
    near = (gap <= reach) & _valid(first) & _valid(second)
    a, b = first[near], second[near]
    common = _common_area(a, b)
    if not bev:
        top = torch.minimum(a[:, 2] + a[:, 5] / 2, b[:, 2] + b[:, 5] / 2)
        bottom = torch.maximum(a[:, 2] - a[:, 5] / 2, b[:, 2] - b[:, 5] / 2)
        common = common * (top - bottom).relu()
    sizes = slice(3, 5 if bev else 6)
    united = a[:, sizes].prod(1) + b[:, sizes].prod(1) - common
    return common.new_zeros(near.shape).masked_scatter(near, common / united)


def box_iou_bev(a: Tensor, b: Tensor, aligned: bool = False) -> Tensor:
    return _iou(a, b, aligned, bev=True)


def box_iou3d(a: Tensor, b: Tensor, aligned: bool = False) -> Tensor:
    return _iou(a, b, aligned, bev=False)


def _box_iou(a: Tensor, b: Tensor) -> Tensor:
    common = (
        (torch.minimum(a[:, None, 2:], b[:, 2:]) - torch.maximum(a[:, None, :2], b[:, :2])).relu().prod(-1)
    )
    areas = [(boxes[:, 2:] - boxes[:, :2]).prod(-1) for boxes in (a, b)]
    return common / (areas[0][:, None] + areas[1] - common)


def greedy(
    iou: Callable[[Tensor, Tensor], Tensor],
    boxes: Tensor,
    scores: Tensor,
    threshold: float,
    labels: Tensor | None,
) -> Tensor:
    left = scores.neg().argsort(stable=True)
    kept = [left[:0]]
    while len(left):
        best, left = left[:1], left[1:]
        kept.append(best)
        removed = iou(boxes[best], boxes[left])[0] > threshold
        left = left[~removed if labels is None else ~removed | (labels[left] != labels[best])]
    return torch.cat(kept)


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, labels: Tensor | None = None) -> Tensor:
    return greedy(_box_iou, boxes, scores, iou_threshold, labels)


def nms_bev(boxes: Tensor, scores: Tensor, iou_threshold: float, labels: Tensor | None = None) -> Tensor:
    return greedy(box_iou_bev, boxes, scores, iou_threshold, labels)


def nms3d(boxes: Tensor, scores: Tensor, iou_threshold: float, labels: Tensor | None = None) -> Tensor:
    return greedy(box_iou3d, boxes, scores, iou_threshold, labels)
