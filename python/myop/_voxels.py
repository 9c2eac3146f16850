"""Voxels, and segments of rows. Segment s of ``values`` is ``values[order[offsets[s] : offsets[s + 1]]]``."""

import torch
from torch import Tensor

from myop._library import operator

_voxelize = operator("voxelize")
_segment_reduce = operator("segment_reduce")
_segment_pad = operator("segment_pad")


def voxelize(
    points: Tensor,
    voxel_size: list[float],
    bounds: list[float],
    offsets: Tensor | None = None,
    max_voxels: int | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Groups points by the cell of a grid that they fall in. It waits for the device.

    Args:
        points: ``[N, 3 or more]``, with x, y and z first. Those off the grid or not finite are dropped.
        voxel_size: Along x, y and z.
        bounds: The grid's minimum corner, and then its maximum.
        offsets: ``[B + 1]``, rising from 0 to N, where the points are several clouds.
        max_voxels: Each cloud keeps only its first voxels.

    Returns:
        ``indices``, int32 ``[V, 4]`` as (cloud, z, y, x), in order of first appearance; ``point_voxel``
        ``[N]``, which is -1 for a dropped point; and ``order`` and ``voxel_offsets`` ``[V + 1]``, in which
        each voxel is a segment of its points, ascending.
    """
    return _voxelize(points, voxel_size, bounds, offsets, max_voxels)


def _voxelize_sizes(points: Tensor, *_: object, **__: object) -> tuple[Tensor, ...]:
    voxels, kept = (torch.library.get_ctx().new_dynamic_size() for _ in range(2))
    longs = (points.new_empty(size, dtype=torch.int64) for size in (points.shape[0], kept, voxels + 1))
    return points.new_empty((voxels, 4), dtype=torch.int32), *longs


torch.library.register_fake("myop::voxelize", _voxelize_sizes)


def segment_reduce(values: Tensor, offsets: Tensor, reduce: str, order: Tensor | None = None) -> Tensor:
    """Reduces each segment of rows to one.

    Args:
        values: ``[N, C]``.
        offsets: ``[S + 1]``, rising from 0 to the length of ``order``, or without that to N.
        reduce: "sum", "mean", "max" or "min". The first of equal maxima takes the gradient.
        order: Rows of ``values``. It may leave some out, or repeat them.

    Returns:
        ``[S, C]``, with 0 for an empty segment.
    """
    return _segment_reduce(values, offsets, reduce, order)


def segment_pad(values: Tensor, offsets: Tensor, size: int, order: Tensor | None = None) -> Tensor:
    """The first ``size`` rows of each segment, padded with zeros, as ``[S, size, C]``."""
    return _segment_pad(values, offsets, size, order)
