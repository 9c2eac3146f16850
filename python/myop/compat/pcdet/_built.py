"""Stands in for each module that OpenPCDet's build makes, so that its models can be imported."""

from torch import Tensor

from myop.compat._install import refuse_the_rest
from myop.compat.pcdet.iou3d_nms_utils import boxes_iou_bev

__version__ = "0.6.0"
__getattr__ = refuse_the_rest("the compiled modules of pcdet.ops")


def boxes_overlap_bev_gpu(boxes_a: Tensor, boxes_b: Tensor, ans_overlap: Tensor) -> None:
    """The areas that the footprints share. TransFusion's assigner calls this directly."""
    iou = boxes_iou_bev(boxes_a, boxes_b)
    areas = boxes_a[:, 3:5].prod(1, keepdim=True) + boxes_b[:, 3:5].prod(1)
    ans_overlap.copy_((iou * areas.detach() / (1 + iou)).where(iou > 0, 0))
