"""The ``*_utils`` modules of OpenPCDet's ``pcdet.ops``, which run on the CPU as well as the GPU."""

from myop.compat.pcdet import (
    iou3d_nms_utils,
    pointnet2_batch,
    pointnet2_stack,
    roiaware_pool3d_utils,
    roipoint_pool3d_utils,
    voxel_query_utils,
)

__all__ = [
    "iou3d_nms_utils",
    "pointnet2_batch",
    "pointnet2_stack",
    "roiaware_pool3d_utils",
    "roipoint_pool3d_utils",
    "voxel_query_utils",
]
