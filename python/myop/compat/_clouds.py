"""What the drop-ins for point clouds share. Nothing here waits for the device."""

import torch
from torch import Tensor

from myop._points import farthest_point_sample, group_points, knn


def padded_with_first(index: Tensor) -> Tensor:
    """In int32, with each row's first entry in place of -1, or 0 if it has none."""
    return torch.where(index < 0, index[..., :1].clamp(min=0), index).int()


def offsets_from_ends(ends: Tensor) -> Tensor:
    return torch.nn.functional.pad(ends.long(), [1, 0])


def offsets_from_counts(counts: Tensor) -> Tensor:
    return offsets_from_ends(counts.cumsum(0))


def for_each_row(values: Tensor, offsets: Tensor, rows: int) -> Tensor:
    """Each cloud's value, repeated for its rows."""
    return values.repeat_interleave(offsets.diff(), output_size=rows)


def sample_with_repeats(xyz: Tensor, count: int, offsets: Tensor, sample_offsets: Tensor) -> Tensor:
    """Farthest points as the originals pick them: a cloud's first repeats once all positions are taken."""
    picks = farthest_point_sample(xyz, count, None, offsets, sample_offsets)
    centres = group_points(xyz.detach(), picks.unsqueeze(1)).squeeze(1)
    earliest = knn(centres, centres, 1, None, sample_offsets, sample_offsets)[1].squeeze(1)
    is_new = (picks >= 0) & (earliest == torch.arange(count, device=xyz.device))
    return picks.where(is_new, for_each_row(offsets[:-1], sample_offsets, count))
