"""Volume rendering. Samples are packed: ray r owns those from ``offsets[r]`` to ``offsets[r + 1] - 1``."""

import functools

import torch
from torch import Tensor

from myop._library import operator
from myop._torch_private import script_as_operator

_ray_aabb = operator("ray_aabb")
_march_rays = operator("march_rays")
_volume_render = operator("volume_render")
_distortion_loss = operator("distortion_loss")


def ray_aabb(origins: Tensor, directions: Tensor, aabb: Tensor) -> tuple[Tensor, Tensor]:
    """Where each ray enters and leaves a closed box. There is no gradient.

    Args:
        origins: ``[R, 3]``.
        directions: ``[R, 3]``. They are not normalised, so t counts their lengths.
        aabb: ``[6]``, the box's minimum corner and then its maximum.

    Returns:
        ``t_near`` and ``t_far``, each ``[R]`` and at least 0. Both are 0 for a miss.
    """
    return _ray_aabb(origins, directions, aabb)


def march_rays(
    origins: Tensor,
    directions: Tensor,
    occupancy: Tensor,
    aabb: Tensor,
    step: float,
    near: float = 0.0,
    far: float = 1e10,
    cone_angle: float = 0.0,
    jitter: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Cuts rays into intervals, and keeps those whose midpoints lie in occupied cells.

    It waits for the device. There is no gradient, but ``origins[ray_ids] + t * directions[ray_ids]`` has one.

    Args:
        origins: ``[R, 3]``.
        directions: ``[R, 3]``. They are not normalised, so t counts their lengths.
        occupancy: bool ``[X, Y, Z]``, or ``[K, X, Y, Z]``, where cascade k covers the box scaled by 2^k.
        aabb: ``[6]``, the minimum and the maximum corner of the innermost cascade.
        step: The length of an interval, in t.
        near: No interval starts before this t.
        far: Every midpoint lies before this t.
        cone_angle: An interval is at least this times the t at its start.
        jitter: ``[R]`` in [0, 1], the part of a step by which each ray starts later.

    Returns:
        ``t_starts``, ``t_ends`` and ``ray_ids``, each ``[S]``, and ``offsets`` ``[R + 1]``.
    """
    if far > 1e300:  # AOTInductor cannot load an infinite argument, and TorchScript needs a literal
        far = 1e300
    return _march_rays(origins, directions, occupancy, aabb, step, near, far, cone_angle, jitter)


def _march_rays_sizes(origins: Tensor, *arguments: object, **keywords: object) -> tuple[Tensor, ...]:
    tensors = [value for value in (origins, *arguments, *keywords.values()) if isinstance(value, Tensor)]
    dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors), torch.float32)
    samples = torch.library.get_ctx().new_dynamic_size()
    t_starts, t_ends, ray_ids = (
        origins.new_empty(samples, dtype=kind) for kind in (dtype, dtype, torch.int64)
    )
    return t_starts, t_ends, ray_ids, ray_ids.new_empty(origins.shape[0] + 1)


torch.library.register_fake("myop::march_rays", _march_rays_sizes)
# A saved model that held this function could not be loaded: its default of 1e10 would have become an integer.
script_as_operator(march_rays, "march_rays")


def volume_render(
    sigmas: Tensor,
    colors: Tensor,
    t_starts: Tensor,
    t_ends: Tensor,
    offsets: Tensor,
    min_transmittance: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Composites each ray's samples from front to back.

    Args:
        sigmas: ``[S]``, the densities. An infinite one is opaque.
        colors: ``[S, C]``, for any C.
        t_starts: ``[S]``.
        t_ends: ``[S]``.
        offsets: ``[R + 1]``, rising from 0 to S.
        min_transmittance: A sample that less light than this reaches has the weight 0.

    Returns:
        ``color`` ``[R, C]``; ``opacity`` ``[R]``; ``depth`` ``[R]``, which is not divided by the opacity; and
        ``weights`` ``[S]``. They have the promoted type of sigmas and colors, but ``depth``, like t, is at
        least float32.
    """
    return _volume_render(sigmas, colors, t_starts, t_ends, offsets, min_transmittance)


def distortion_loss(weights: Tensor, t_starts: Tensor, t_ends: Tensor, offsets: Tensor) -> Tensor:
    """How widely each ray's ``weights`` ``[S]`` are spread along it (Barron et al. 2022), as ``[R]``.

    A ray along which the midpoints fall gives NaN.
    """
    return _distortion_loss(weights, t_starts, t_ends, offsets)
