"""Voxel R-CNN's search for neighbours."""

from collections.abc import Sequence

from torch import Tensor, nn

import myop
from myop.compat._clouds import for_each_row, offsets_from_counts, padded_with_first
from myop.compat._install import refuse_the_rest

__all__ = ["VoxelQuery", "VoxelQueryAndGrouping", "voxel_query"]
__getattr__ = refuse_the_rest("voxel_query_utils")


def voxel_query(
    max_range: Sequence[int],
    radius: float,
    nsample: int,
    xyz: Tensor,
    new_xyz: Tensor,
    new_coords: Tensor,
    point_indices: Tensor,
) -> tuple[Tensor, Tensor]:
    """int32 rows of ``xyz``, padded with each ball's first or with 0, and which balls are empty."""
    found = myop.voxel_query(xyz, point_indices, new_xyz, new_coords, list(max_range), radius, nsample)
    return padded_with_first(found), found[:, 0] < 0


class VoxelQuery:
    apply = staticmethod(voxel_query)


class VoxelQueryAndGrouping(nn.Module):
    def __init__(self, max_range: Sequence[int], radius: float, nsample: int) -> None:
        super().__init__()
        self.max_range, self.radius, self.nsample = max_range, radius, nsample

    def forward(
        self,
        new_coords: Tensor,
        xyz: Tensor,
        xyz_batch_cnt: Tensor,
        new_xyz: Tensor,
        new_xyz_batch_cnt: Tensor,
        features: Tensor,
        voxel2point_indices: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Features ``[M, C, K]``, positions ``[M, 3, K]``, and the empty balls.

        Those get the first point of their cloud.
        """
        rows, empty = voxel_query(
            self.max_range, self.radius, self.nsample, xyz, new_xyz, new_coords, voxel2point_indices
        )
        firsts = offsets_from_counts(xyz_batch_cnt)[:-1].masked_fill(xyz_batch_cnt == 0, -1)
        firsts = for_each_row(firsts, offsets_from_counts(new_xyz_batch_cnt), len(rows))
        rows = rows.where(~empty[:, None], firsts[:, None])
        return (
            myop.group_points(features, rows).mT.contiguous(),
            myop.group_points(xyz, rows).mT.contiguous(),
            empty,
        )
