"""IoUs, which OpenPCDet's losses treat as constants, and non-maximum suppression."""

import torch
from torch import Tensor

import myop
from myop.compat._install import refuse_the_rest
from myop.compat.pcdet._arrays import Array, as_tensor, like

__all__ = [
    "boxes_aligned_iou3d_gpu",
    "boxes_bev_iou_cpu",
    "boxes_iou3d_gpu",
    "boxes_iou_bev",
    "nms_gpu",
    "nms_normal_gpu",
    "paired_boxes_iou3d_gpu",
]
__getattr__ = refuse_the_rest("iou3d_nms_utils")


def _footprints(boxes: Tensor) -> Tensor:
    """The original reads neither z nor dz from above, so callers with 2D boxes leave them 0."""
    footprints = boxes.detach().clone()
    footprints[..., 2:6:3] = 1
    return footprints


def boxes_iou_bev(boxes_a: Tensor, boxes_b: Tensor) -> Tensor:
    return myop.box_iou_bev(_footprints(boxes_a), _footprints(boxes_b))


def boxes_bev_iou_cpu(boxes_a: Array, boxes_b: Array) -> Array:
    return like(boxes_b, boxes_iou_bev(as_tensor(boxes_a), as_tensor(boxes_b)))


def boxes_iou3d_gpu(boxes_a: Tensor, boxes_b: Tensor) -> Tensor:
    return myop.box_iou3d(boxes_a.detach(), boxes_b.detach())


def paired_boxes_iou3d_gpu(boxes_a: Tensor, boxes_b: Tensor) -> Tensor:
    """``[N]``."""
    return myop.box_iou3d(boxes_a.detach(), boxes_b.detach(), aligned=True)


def boxes_aligned_iou3d_gpu(boxes_a: Tensor, boxes_b: Tensor) -> Tensor:
    """``[N, 1]``."""
    return paired_boxes_iou3d_gpu(boxes_a, boxes_b).unsqueeze(1)


def nms_gpu(
    boxes: Tensor, scores: Tensor, thresh: float, pre_maxsize: int | None = None, **kwargs: object
) -> tuple[Tensor, None]:
    """Among the ``pre_maxsize`` best. Callers pass their whole configuration as keywords."""
    boxes = _footprints(boxes)
    if pre_maxsize is None or pre_maxsize >= len(boxes):
        return myop.nms_bev(boxes, scores, thresh), None
    best = scores.neg().argsort(stable=True)[:pre_maxsize]
    return best[myop.nms_bev(boxes[best], scores[best], thresh)], None


def nms_normal_gpu(boxes: Tensor, scores: Tensor, thresh: float, **kwargs: object) -> tuple[Tensor, None]:
    """As if every heading were 0."""
    centres, reach = boxes[:, :2], boxes[:, 3:5] / 2
    return myop.nms(torch.cat([centres - reach, centres + reach], 1), scores, thresh), None
