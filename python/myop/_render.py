"""Volume rendering. Samples are packed: ray r owns those from ``offsets[r]`` to ``offsets[r + 1] - 1``."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from myop._library import operator
from myop._torch_private import script_as_operator

_ray_aabb = operator("ray_aabb")
_march_rays = operator("march_rays")
_volume_render = operator("volume_render")
_distortion_loss = operator("distortion_loss")
_alpha_weights = operator("alpha_weights")
_accumulate_rays = operator("accumulate_rays")
_resample_rays = operator("resample_rays")
_spherical_harmonics = operator("spherical_harmonics")

if TYPE_CHECKING:
    Box = Tensor | Sequence[float]
else:
    Box = Tensor  # TorchScript reads the annotations, and knows no Sequence


def _box_beside(origins: Tensor, aabb: Sequence[float]) -> Tensor:
    return origins.new_tensor(aabb, dtype=torch.promote_types(origins.dtype, torch.float32))


def ray_aabb(origins: Tensor, directions: Tensor, aabb: Box) -> tuple[Tensor, Tensor]:
    """Where each ray enters and leaves a closed box. There is no gradient.

    Args:
        origins: ``[R, 3]``.
        directions: ``[R, 3]``. They are not normalised, so t counts their lengths.
        aabb: Six numbers, the box's minimum corner and then its maximum.

    Returns:
        ``t_near`` and ``t_far``, each ``[R]`` and at least 0. Both are 0 for a miss.
    """
    if not isinstance(aabb, Tensor):
        aabb = _box_beside(origins, aabb)
    return _ray_aabb(origins, directions, aabb)


def march_rays(
    origins: Tensor,
    directions: Tensor,
    occupancy: Tensor,
    aabb: Box,
    step: float,
    near: float = 0.0,
    far: float = 1e10,
    cone_angle: float = 0.0,
    jitter: Tensor | None = None,
    t_min: Tensor | None = None,
    t_max: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Cuts rays into intervals, and keeps those whose midpoints lie in occupied cells.

    It waits for the device. There is no gradient, but ``origins[ray_ids] + t * directions[ray_ids]`` has one.

    Args:
        origins: ``[R, 3]``.
        directions: ``[R, 3]``. They are not normalised, so t counts their lengths.
        occupancy: bool ``[X, Y, Z]``, or ``[K, X, Y, Z]``, where cascade k covers the box scaled by 2^k.
        aabb: Six numbers, the minimum and the maximum corner of the innermost cascade.
        step: The length of an interval, in t.
        near: No interval starts before this t.
        far: Every midpoint lies before this t.
        cone_angle: An interval is at least this times the t at its start.
        jitter: ``[R]`` in [0, 1], the part of a step by which each ray starts later.
        t_min: ``[R]``, which raises ``near`` ray by ray. A ray with a NaN here has no samples.
        t_max: ``[R]``, which lowers ``far`` likewise.

    Returns:
        ``t_starts``, ``t_ends`` and ``ray_ids``, each ``[S]``, and ``offsets`` ``[R + 1]``.
    """
    if not isinstance(aabb, Tensor):
        aabb = _box_beside(origins, aabb)
    if far > 1e300:  # AOTInductor cannot load an infinite argument, and TorchScript needs a literal
        far = 1e300
    return _march_rays(
        origins, directions, occupancy, aabb, step, near, far, cone_angle, jitter, t_min, t_max
    )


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


def alpha_weights(alphas: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """The ``weights`` and the ``transmittance``, each ``[S]``, of samples with the opacities ``alphas``.

    The transmittance is the product of ``1 - alpha`` over the samples in front, and the weight is that times
    alpha. The gradient is exact at an alpha of 1 too.
    """
    return _alpha_weights(alphas, offsets)


def accumulate_rays(weights: Tensor, values: Tensor, offsets: Tensor) -> Tensor:
    """Each ray's sum of ``weights`` ``[S]`` times ``values`` ``[S, C]``: ``[R, C]``, of the promoted type."""
    return _accumulate_rays(weights, values, offsets)


def resample_rays(
    edges: Tensor, cdf: Tensor, count: int, jitter: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Places samples at even steps of each ray's CDF. There is no gradient.

    Args:
        edges: ``[R, K + 1]``, the edges of K bins.
        cdf: ``[R, K + 1]``, its values there. It must not fall, and need not run from 0 to 1.
        count: Of samples on a ray.
        jitter: ``[R]`` in [0, 1], where in its step each of a ray's samples lies. By default, in the middle.

    Returns:
        ``edges`` ``[R, count + 1]``, which lie midway between the ``samples`` ``[R, count]``.
    """
    return _resample_rays(edges, cdf, count, jitter)


def spherical_harmonics(directions: Tensor, degree: int) -> Tensor:
    """The real harmonics of the first ``degree`` bands, up to 8, with the Condon-Shortley sign.

    ``directions`` is ``[..., 3]``, and is not normalised. The result is ``[..., degree ** 2]``, of its type.
    """
    return _spherical_harmonics(directions, degree)
