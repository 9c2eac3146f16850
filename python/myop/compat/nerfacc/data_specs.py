"""Values along rays: ``[rays, n]``, or flat with a ``packed_info`` of each ray's start and count."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class _AlongRays:
    vals: Tensor
    packed_info: Tensor | None = None
    ray_indices: Tensor | None = None

    @property
    def device(self) -> torch.device:
        return self.vals.device


@dataclass
class RaySamples(_AlongRays):
    is_valid: Tensor | None = None


@dataclass
class RayIntervals(_AlongRays):
    """The edges of intervals. One that two intervals share is both a left and a right one."""

    is_left: Tensor | None = None
    is_right: Tensor | None = None
