"""PointRCNN's pooling."""

from collections.abc import Sequence

from torch import Tensor, nn

import myop
from myop.compat._install import refuse_the_rest

__all__ = ["RoIPointPool3d", "RoIPointPool3dFunction"]
__getattr__ = refuse_the_rest("roipoint_pool3d_utils")


class RoIPointPool3dFunction:
    @staticmethod
    def apply(
        points: Tensor,
        point_features: Tensor,
        boxes3d: Tensor,
        pool_extra_width: float | Sequence[float],
        num_sampled_points: int = 512,
    ) -> tuple[Tensor, Tensor]:
        """The pooled rows, and 1 for each empty box. The width is added once to each full size."""
        grown = boxes3d.detach().clone()
        grown[..., 3:6] += grown.new_tensor(pool_extra_width)
        pooled, count = myop.roipool3d(points, point_features, grown, num_sampled_points)
        return pooled, (count == 0).int()


class RoIPointPool3d(nn.Module):
    def __init__(
        self, num_sampled_points: int = 512, pool_extra_width: float | Sequence[float] = 1.0
    ) -> None:
        super().__init__()
        self.num_sampled_points = num_sampled_points
        self.pool_extra_width = pool_extra_width

    def forward(self, points: Tensor, point_features: Tensor, boxes3d: Tensor) -> tuple[Tensor, Tensor]:
        return RoIPointPool3dFunction.apply(
            points, point_features, boxes3d, self.pool_extra_width, self.num_sampled_points
        )
