"""The portable forms of the rendering operators."""

import math

import torch
from torch import Tensor

from myop import reference
from myop._onnx.common import reduce_rows, running_totals, segment_of_each, widened, working_type

_OPAQUE = 750.0  # an optical depth that lets no float64 of light through


class _Rays:
    def __init__(self, offsets: Tensor, samples: int) -> None:
        self.offsets = offsets.long()
        self.of_sample = segment_of_each(self.offsets, samples)

    def sum_in_front(self, values: Tensor) -> Tensor:
        """One sum runs over all the rays, so it needs float64 or integers, and finite terms."""
        totals = running_totals(values)
        return totals[:-1] - totals.index_select(0, self.offsets.index_select(0, self.of_sample))

    def sum(self, values: Tensor) -> Tensor:
        return reduce_rows(
            values, self.of_sample, values.new_zeros(self.offsets.shape[0] - 1, *values.shape[1:])
        )


def volume_render(
    sigmas: Tensor,
    colors: Tensor,
    t_starts: Tensor,
    t_ends: Tensor,
    offsets: Tensor,
    min_transmittance: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    working = working_type(sigmas, colors, t_starts, t_ends)
    rays = _Rays(offsets, sigmas.shape[0])

    lengths = t_ends.double() - t_starts.double()
    depths = (sigmas.double() * lengths).masked_fill(lengths == 0, 0)
    unknown = depths.isnan()
    depths = depths.masked_fill(unknown, 0).clamp(-_OPAQUE, _OPAQUE)
    transmittances = (-rays.sum_in_front(depths)).exp()
    weights = (transmittances * (1 - (-depths).exp())).masked_fill(unknown, math.nan)
    weights = weights.masked_fill(transmittances < min_transmittance, 0).to(working)
    weights = weights.masked_fill(rays.sum_in_front(unknown.long()) > 0, math.nan)

    result = torch.promote_types(sigmas.dtype, colors.dtype)
    color = rays.sum(weights[:, None] * colors.to(working))
    depth = rays.sum(weights * (t_starts.to(working) + t_ends.to(working)) / 2)
    return color.to(result), rays.sum(weights).to(result), depth, weights.to(result)


def alpha_weights(alphas: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """A product is a sum of logarithms, with signs and NaNs counted apart."""
    rays = _Rays(offsets, alphas.shape[0])
    passed = 1 - alphas.double()
    unknown = passed.isnan()
    sizes = rays.sum_in_front(passed.abs().log().masked_fill(unknown, 0).clamp(-_OPAQUE, _OPAQUE)).exp()
    transmittance = sizes.where(rays.sum_in_front((passed < 0).long()) % 2 == 0, -sizes)
    transmittance = transmittance.masked_fill(rays.sum_in_front(unknown.long()) > 0, math.nan)
    return (transmittance * alphas).to(alphas.dtype), transmittance.to(alphas.dtype)


def accumulate_rays(weights: Tensor, values: Tensor, offsets: Tensor) -> Tensor:
    factors, rows = widened(weights, values)
    sums = _Rays(offsets, weights.shape[0]).sum(factors[:, None] * rows)
    return sums.to(torch.promote_types(weights.dtype, values.dtype))


def resample_rays(edges: Tensor, cdf: Tensor, count: int, jitter: Tensor | None) -> tuple[Tensor, Tensor]:
    edges, cdf, *jitters = widened(edges, cdf, *([] if jitter is None else [jitter]))
    return reference.resample_rays(edges, cdf, count, *jitters)


def spherical_harmonics(directions: Tensor, degree: int) -> Tensor:
    """The terms of its polynomials cancel, and so are summed in float64."""
    return reference.spherical_harmonics(directions.double(), degree).to(directions.dtype)
