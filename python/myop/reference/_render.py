import math

import torch
from torch import Tensor
from torch.nn import functional


def ray_aabb(origins: Tensor, directions: Tensor, aabb: Tensor) -> tuple[Tensor, Tensor]:
    origins, directions, (low, high) = origins.detach(), directions.detach(), aabb.detach().view(2, 3)
    crossings = torch.stack([low - origins, high - origins]) / directions
    parallel = directions == 0
    t_near = crossings.amin(0).masked_fill(parallel, 0).amax(1).clamp(min=0)
    t_far = crossings.amax(0).masked_fill(parallel, math.inf).amin(1)
    in_slab = (low <= origins) & (origins <= high)
    usable = origins.isfinite() & directions.isfinite() & (low <= high) & (in_slab | ~parallel)
    hits = usable.all(1) & ~parallel.all(1) & (t_near <= t_far)
    return t_near.where(hits, 0), t_far.where(hits, 0)


def _is_occupied(occupancy: Tensor, unit: Tensor) -> Tensor:
    """For points [N, 3], in units in which the first of the cascades [K, X, Y, Z] spans [-1, 1]."""
    cascade = unit.abs().amax(1).log2().ceil().clamp(0, len(occupancy) - 1)
    size = torch.tensor(occupancy.shape[1:], device=unit.device)
    cell = ((unit / 2 ** cascade[:, None] + 1) / 2 * size).floor().clamp(min=0).minimum(size - 1).long()
    return occupancy[cascade.long(), cell[:, 0], cell[:, 1], cell[:, 2]]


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
    """All the rays advance together, one step at a time."""
    origins, directions, (low, high) = origins.detach(), directions.detach(), aabb.detach().view(2, 3)
    occupancy = occupancy.reshape(-1, *occupancy.shape[-3:])
    centre, half = (low + high) / 2, (high - low) / 2
    reach = half * 2 ** (len(occupancy) - 1)
    t_near, t_far = ray_aabb(origins, directions, torch.cat([centre - reach, centre + reach]))

    t = t_near.clamp(min=near) + (0 if jitter is None else jitter.detach() * step)
    rays = torch.arange(len(t), device=t.device)
    found = [(t[:0], t[:0], rays[:0])]
    while len(rays):
        following = t + (t * cone_angle).clamp(min=step)
        alive = (t + following) / 2 < t_far[rays].clamp(max=far)
        t, following, rays = t[alive], following[alive], rays[alive]
        midpoints = origins[rays] + (t + following)[:, None] / 2 * directions[rays]
        kept = _is_occupied(occupancy, (midpoints - centre) / half)
        found.append((t[kept], following[kept], rays[kept]))
        t = following

    t_starts, t_ends, ray_ids = (torch.cat(parts) for parts in zip(*found, strict=True))
    ray_ids, order = ray_ids.sort(stable=True)
    offsets = functional.pad(ray_ids.bincount(minlength=len(origins)).cumsum(0), (1, 0))
    return t_starts[order], t_ends[order], ray_ids, offsets


def _padded(offsets: Tensor, *packed: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Which slots of [R, the longest ray] hold a sample, and each tensor in those with zeros elsewhere."""
    counts = offsets.diff()
    filled = torch.arange(int(counts.max()) if len(counts) else 0, device=offsets.device) < counts[:, None]
    return filled, [t.new_zeros(*filled.shape, *t.shape[1:]).index_put((filled,), t) for t in packed]


def volume_render(
    sigmas: Tensor,
    colors: Tensor,
    t_starts: Tensor,
    t_ends: Tensor,
    offsets: Tensor,
    min_transmittance: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    lengths = t_ends - t_starts
    opaque = sigmas.isposinf() & (lengths != 0)
    usable = sigmas.isfinite() | (~opaque & (lengths != 0))
    packed_alphas = torch.where(opaque, 1, -torch.expm1(-sigmas.where(usable, 0) * lengths))
    filled, (alphas, colors, midpoints) = _padded(offsets, packed_alphas, colors, (t_starts + t_ends) / 2)
    transmittances = functional.pad(1 - alphas, (1, 0), value=1).cumprod(1)[:, :-1]
    weights = torch.where((transmittances < min_transmittance) | ~filled, 0, transmittances * alphas)
    return (weights[..., None] * colors).sum(1), weights.sum(1), (weights * midpoints).sum(1), weights[filled]


def distortion_loss(weights: Tensor, t_starts: Tensor, t_ends: Tensor, offsets: Tensor) -> Tensor:
    """Over all pairs of samples."""
    _, (weights, midpoints, lengths) = _padded(offsets, weights, (t_starts + t_ends) / 2, t_ends - t_starts)
    pairs = weights[:, :, None] * weights[:, None] * (midpoints[:, :, None] - midpoints[:, None]).abs()
    return pairs.sum((1, 2)) + (weights.square() * lengths).sum(1) / 3
