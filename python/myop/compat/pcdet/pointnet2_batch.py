"""``pointnet2_batch.pointnet2_utils``: that of pointnet2_ops, except that sampling skips no point."""

from torch import Tensor

from myop.compat import pointnet2_utils
from myop.compat._install import refuse_the_rest
from myop.compat.pointnet2_utils import (
    BallQuery,
    GatherOperation,
    GroupAll,
    GroupingOperation,
    QueryAndGroup,
    ThreeInterpolate,
    ThreeNN,
    ball_query,
    gather_operation,
    grouping_operation,
    three_interpolate,
    three_nn,
)

__all__ = [
    "BallQuery",
    "FarthestPointSampling",
    "GatherOperation",
    "GroupAll",
    "GroupingOperation",
    "QueryAndGroup",
    "ThreeInterpolate",
    "ThreeNN",
    "ball_query",
    "farthest_point_sample",
    "furthest_point_sample",
    "gather_operation",
    "grouping_operation",
    "three_interpolate",
    "three_nn",
]
__getattr__ = refuse_the_rest("pointnet2_batch.pointnet2_utils")


def farthest_point_sample(xyz: Tensor, npoint: int) -> Tensor:
    return pointnet2_utils.furthest_point_sample(xyz, npoint, skip_origin=False)


furthest_point_sample = farthest_point_sample


class FarthestPointSampling:
    apply = staticmethod(farthest_point_sample)
