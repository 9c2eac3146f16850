"""The portable form of volume_render."""

import math

import torch
from torch import Tensor

from myop._onnx.common import reduce_rows, running_totals, segment_of_each, working_type

_OPAQUE = 750.0  # an optical depth that lets no float64 of light through


def volume_render(
    sigmas: Tensor,
    colors: Tensor,
    t_starts: Tensor,
    t_ends: Tensor,
    offsets: Tensor,
    min_transmittance: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    working = working_type(sigmas, colors, t_starts, t_ends)
    offsets = offsets.long()
    rays = segment_of_each(offsets, sigmas.shape[0])
    firsts = offsets.index_select(0, rays)

    def sum_in_front(values: Tensor) -> Tensor:
        totals = running_totals(values)
        return totals[:-1] - totals.index_select(0, firsts)

    def sum_of_ray(values: Tensor) -> Tensor:
        return reduce_rows(values, rays, values.new_zeros(offsets.shape[0] - 1, *values.shape[1:]))

    # One sum runs over all the rays, so it needs float64 and finite terms. NaNs are counted apart.
    lengths = t_ends.double() - t_starts.double()
    depths = (sigmas.double() * lengths).masked_fill(lengths == 0, 0)
    unknown = depths.isnan()
    depths = depths.masked_fill(unknown, 0).clamp(-_OPAQUE, _OPAQUE)
    transmittances = (-sum_in_front(depths)).exp()
    weights = (transmittances * (1 - (-depths).exp())).masked_fill(unknown, math.nan)
    weights = weights.masked_fill(transmittances < min_transmittance, 0).to(working)
    weights = weights.masked_fill(sum_in_front(unknown.long()) > 0, math.nan)

    result = torch.promote_types(sigmas.dtype, colors.dtype)
    color = sum_of_ray(weights[:, None] * colors.to(working))
    depth = sum_of_ray(weights * (t_starts.to(working) + t_ends.to(working)) / 2)
    return color.to(result), sum_of_ray(weights).to(result), depth, weights.to(result)
