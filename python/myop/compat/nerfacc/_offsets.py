"""Between nerfacc's three ways to say which ray a sample is on, and myop's offsets."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from myop._torch_private import assert_on_device


def offsets_of(
    values: Tensor, packed_info: Tensor | None, ray_indices: Tensor | None, n_rays: int | None = None
) -> Tensor:
    """Given neither ``packed_info`` nor ``ray_indices``, the last dimension runs along the rays."""
    if packed_info is None and ray_indices is None:
        return torch.arange(math.prod(values.shape[:-1]) + 1, device=values.device) * values.shape[-1]
    if values.dim() != 1:
        raise ValueError(f"packed samples must be flat, got {list(values.shape)}")
    if packed_info is not None:
        starts, counts = packed_info.unbind(1)
        offsets = functional.pad(counts.cumsum(0), (1, 0))
        assert_on_device(
            ((starts == offsets[:-1]) | (counts == 0)).all(),
            "myop's nerfacc: in packed_info each ray must start where the last one ends",
        )
        return offsets
    assert ray_indices is not None
    if n_rays is None:
        n_rays = int(ray_indices[-1]) + 1 if len(ray_indices) else 0
    assert_on_device(
        (ray_indices[:-1] <= ray_indices[1:]).all(), "myop's nerfacc: ray_indices must be sorted"
    )
    rays = torch.arange(n_rays + 1, device=ray_indices.device, dtype=ray_indices.dtype)
    return torch.searchsorted(ray_indices.contiguous(), rays)


def packed_info_of(offsets: Tensor) -> Tensor:
    return torch.stack([offsets[:-1], offsets.diff()], 1)


def rays_of(offsets: Tensor, samples: int) -> Tensor:
    return torch.searchsorted(offsets, torch.arange(samples, device=offsets.device), right=True) - 1


def places_of(offsets: Tensor, rays: Tensor) -> Tensor:
    """How many samples lie before each on its ray."""
    return torch.arange(len(rays), device=rays.device) - offsets[rays]


def longest(offsets: Tensor) -> int:
    return int(offsets.diff().max()) if len(offsets) > 1 else 0
