"""Which points lie in which boxes, and Part-A2's pooling."""

from collections.abc import Sequence

from torch import Tensor, nn

import myop
from myop.compat._install import refuse_the_rest
from myop.compat.pcdet._arrays import Array, as_tensor, like

__all__ = ["RoIAwarePool3d", "RoIAwarePool3dFunction", "points_in_boxes_cpu", "points_in_boxes_gpu"]
__getattr__ = refuse_the_rest("roiaware_pool3d_utils")


def points_in_boxes_cpu(points: Array, boxes: Array) -> Array:
    """0 or 1 in int32, as ``[M, N]``. Each box reaches 1 cm further in x and y."""
    grown = as_tensor(boxes).clone()
    grown[:, 3:5] += 0.02
    return like(boxes, myop.points_in_boxes(as_tensor(points)[None], grown[None])[0].int())


def points_in_boxes_gpu(points: Tensor, boxes: Tensor) -> Tensor:
    """Each point's first box or -1, in int32, as ``[B, N]``."""
    return myop.first_box(points, boxes).int()


class RoIAwarePool3dFunction:
    @staticmethod
    def apply(
        rois: Tensor,
        pts: Tensor,
        pts_feature: Tensor,
        out_size: int | Sequence[int],
        max_pts_each_voxel: int,
        pool_method: str,
    ) -> Tensor:
        if pool_method not in ("max", "avg"):
            raise ValueError(f'pool_method must be "max" or "avg", got "{pool_method}"')
        cells = [out_size] * 3 if isinstance(out_size, int) else list(out_size)
        reduce = "max" if pool_method == "max" else "mean"
        # The original keeps a cell's count in the place of one of its points.
        return myop.roiaware_pool3d(pts, pts_feature, rois, cells, reduce, max_pts_each_voxel - 1)


class RoIAwarePool3d(nn.Module):
    def __init__(self, out_size: int | Sequence[int], max_pts_each_voxel: int = 128) -> None:
        super().__init__()
        self.out_size = out_size
        self.max_pts_each_voxel = max_pts_each_voxel

    def forward(self, rois: Tensor, pts: Tensor, pts_feature: Tensor, pool_method: str = "max") -> Tensor:
        return RoIAwarePool3dFunction.apply(
            rois, pts, pts_feature, self.out_size, self.max_pts_each_voxel, pool_method
        )
