"""Every operator in plain PyTorch, with the same arguments.

These share no code with the kernels. They compute in the type they are given and check nothing: they are
for reading, and for testing against in float64.
"""

from myop.reference._attention import (
    attention_step1,
    attention_step2,
    attention_step2_with_rel_pos_value,
    dot_prod_with_idx,
    dot_prod_with_idx_all,
    precompute_all,
    segment_softmax,
    window_attention,
    window_bins,
    window_partition,
)
from myop.reference._boxes import (
    box_iou3d,
    box_iou_bev,
    first_box,
    nms,
    nms3d,
    nms_bev,
    points_in_boxes,
    roiaware_pool3d,
    roipool3d,
)
from myop.reference._deform import deform_attention, deform_conv2d
from myop.reference._depth import depth_avg_pool, depthconv
from myop.reference._image import sobel
from myop.reference._interpolate import (
    bilinear_grid,
    hash_encode,
    trilinear,
    trilinear_grid,
    trilinear_interpolation,
)
from myop.reference._mlp import fused_mlp
from myop.reference._points import (
    ball_query,
    chamfer_distance,
    farthest_point_sample,
    group_points,
    interpolate_points,
    knn,
    voxel_query,
)
from myop.reference._pointwise import mymul, myrelu
from myop.reference._render import (
    accumulate_rays,
    alpha_weights,
    distortion_loss,
    march_rays,
    ray_aabb,
    resample_rays,
    spherical_harmonics,
    volume_render,
)
from myop.reference._sparse import padded_strided_map, sparse_conv, sparse_pool, strided_map, submanifold_map
from myop.reference._voxels import segment_pad, segment_reduce, voxelize

__all__ = [
    "accumulate_rays",
    "alpha_weights",
    "attention_step1",
    "attention_step2",
    "attention_step2_with_rel_pos_value",
    "ball_query",
    "bilinear_grid",
    "box_iou3d",
    "box_iou_bev",
    "chamfer_distance",
    "deform_attention",
    "deform_conv2d",
    "depth_avg_pool",
    "depthconv",
    "distortion_loss",
    "dot_prod_with_idx",
    "dot_prod_with_idx_all",
    "farthest_point_sample",
    "first_box",
    "fused_mlp",
    "group_points",
    "hash_encode",
    "interpolate_points",
    "knn",
    "march_rays",
    "mymul",
    "myrelu",
    "nms",
    "nms3d",
    "nms_bev",
    "padded_strided_map",
    "points_in_boxes",
    "precompute_all",
    "ray_aabb",
    "resample_rays",
    "roiaware_pool3d",
    "roipool3d",
    "segment_pad",
    "segment_reduce",
    "segment_softmax",
    "sobel",
    "sparse_conv",
    "sparse_pool",
    "spherical_harmonics",
    "strided_map",
    "submanifold_map",
    "trilinear",
    "trilinear_grid",
    "trilinear_interpolation",
    "volume_render",
    "voxel_query",
    "voxelize",
    "window_attention",
    "window_bins",
    "window_partition",
]
