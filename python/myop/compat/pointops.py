"""What Point Transformer v1 and v2 call in Pointcept's pointops. An ``offset`` is where each cloud ends."""

import torch
from torch import Tensor

import myop
from myop.compat._clouds import offsets_from_ends, sample_with_repeats
from myop.compat._install import refuse_the_rest

__all__ = [
    "batch2offset",
    "farthest_point_sampling",
    "grouping",
    "grouping2",
    "interpolation",
    "interpolation2",
    "knn_query",
    "knn_query_and_group",
    "offset2batch",
]
__getattr__ = refuse_the_rest("pointops")

_MISSING_DISTANCE = 1e5


def _widened(features: Tensor) -> Tensor:
    """The original's results are float32 under autocast too, and its callers add to them in place."""
    return features.to(torch.promote_types(features.dtype, torch.float32))


def knn_query(
    nsample: int, xyz: Tensor, offset: Tensor, new_xyz: Tensor | None = None, new_offset: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """int32 indices and distances without gradients, each ``[M, nsample]``, padded with -1 and 1e5."""
    xyz, offsets = xyz.detach(), offsets_from_ends(offset)
    if new_xyz is None or new_offset is None:
        dist2, index = myop.knn(xyz, xyz, nsample, None, offsets, offsets)
    else:
        dist2, index = myop.knn(xyz, new_xyz.detach(), nsample, None, offsets, offsets_from_ends(new_offset))
    return index.int(), dist2.sqrt().masked_fill_(index < 0, _MISSING_DISTANCE)


def farthest_point_sampling(xyz: Tensor, offset: Tensor, new_offset: Tensor) -> Tensor:
    """int32 rows of ``xyz``. It waits for the device to learn how many."""
    offsets, sample_offsets = offsets_from_ends(offset), offsets_from_ends(new_offset)
    return sample_with_repeats(xyz, int(sample_offsets[-1]), offsets, sample_offsets).int()


def grouping2(input: Tensor, idx: Tensor) -> Tensor:
    return myop.group_points(_widened(input), idx)


def grouping(
    idx: Tensor, feat: Tensor, xyz: Tensor, new_xyz: Tensor | None = None, with_xyz: bool = False
) -> Tensor:
    """``[M, K, C]``, after the neighbours' offsets from their centre if ``with_xyz``. -1 gives zeros."""
    grouped = grouping2(feat, idx)
    if not with_xyz:
        return grouped
    relative = myop.group_points(xyz, idx) - (xyz if new_xyz is None else new_xyz).unsqueeze(1)
    return torch.cat([relative.masked_fill(idx.unsqueeze(2) < 0, 0), grouped], 2)


def knn_query_and_group(
    feat: Tensor,
    xyz: Tensor,
    offset: Tensor | None = None,
    new_xyz: Tensor | None = None,
    new_offset: Tensor | None = None,
    idx: Tensor | None = None,
    nsample: int | None = None,
    with_xyz: bool = False,
) -> tuple[Tensor, Tensor]:
    if idx is None:
        if offset is None or nsample is None:
            raise ValueError("knn_query_and_group needs idx, or else offset and nsample")
        idx = knn_query(nsample, xyz, offset, new_xyz, new_offset)[0]
    return grouping(idx, feat, xyz, new_xyz, with_xyz), idx


def interpolation(
    xyz: Tensor, new_xyz: Tensor, feat: Tensor, offset: Tensor, new_offset: Tensor, k: int = 3
) -> Tensor:
    """The features at ``new_xyz``, from its k nearest points by their inverse distances."""
    index, distances = knn_query(k, xyz, offset, new_xyz, new_offset)
    weights = 1 / (distances + 1e-8)
    return myop.interpolate_points(_widened(feat), index, weights / weights.sum(1, keepdim=True))


interpolation2 = interpolation


def offset2batch(offset: Tensor) -> Tensor:
    return torch.repeat_interleave(offsets_from_ends(offset).diff().long())


def batch2offset(batch: Tensor) -> Tensor:
    return batch.bincount().cumsum(0).int()
