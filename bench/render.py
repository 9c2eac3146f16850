"""Rows for volume_render, distortion_loss, march_rays and ray_aabb, in float32."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

import myop
from bench.rows import Row, Step, compiled, every_gradient, forward, scaled
from myop import reference

STEP = 3**0.5 / 1024  # in a box of side 1
BATCHES = (8192, 640_000)  # a training step, and a picture of 800 x 800


def sums_before(values: Tensor, ray_ids: Tensor, offsets: Tensor) -> Tensor:
    """One running sum over all the rays needs float64."""
    sums = functional.pad(values.cumsum(0, dtype=torch.float64), (1, 0))
    return (sums[:-1] - sums.index_select(0, offsets).index_select(0, ray_ids)).float()


def ray_sums(values: Tensor, ray_ids: Tensor, offsets: Tensor) -> Tensor:
    if values.is_cuda:
        return values.new_zeros(len(offsets) - 1, *values.shape[1:]).index_add(0, ray_ids, values)
    return torch.segment_reduce(values, "sum", offsets=offsets, unsafe=True)


def packed_counts(rays: int) -> Tensor:
    return torch.randint(1, 128, (rays,)) * (torch.rand(rays) < 0.5)


def _packed_rows(name: str, counts: Tensor, device: torch.device) -> Iterator[Row]:
    counts = counts.to(device)
    offsets = functional.pad(counts.cumsum(0), (1, 0))
    ray_ids = torch.repeat_interleave(counts)
    t_starts = 2 + STEP * (torch.arange(len(ray_ids), device=device) - offsets[ray_ids])
    t_ends = t_starts + STEP
    sigmas, colors = 40 * torch.rand_like(t_starts), torch.rand(len(ray_ids), 3, device=device)

    def render(sigmas: Tensor, colors: Tensor) -> tuple[Tensor, ...]:
        thickness = sigmas * (t_ends - t_starts)
        weights = -torch.expm1(-thickness) * torch.exp(-sums_before(thickness, ray_ids, offsets))
        terms = (weights[:, None] * colors, weights, weights * (t_starts + t_ends) / 2)
        return *(ray_sums(term, ray_ids, offsets) for term in terms), weights

    def distort(weights: Tensor) -> tuple[Tensor]:
        midpoints = (t_starts + t_ends) / 2 - 2
        in_front, moment = (sums_before(term, ray_ids, offsets) for term in (weights, weights * midpoints))
        terms = 2 * weights * (midpoints * in_front - moment) + weights.square() * (t_ends - t_starts) / 3
        return (ray_sums(terms, ray_ids, offsets),)

    intervals = (t_starts, t_ends, offsets)
    weights = myop.volume_render(sigmas, colors, t_starts, t_ends, offsets)[3]
    read = sum(tensor.nbytes for tensor in intervals)
    for work, ours, plain, inputs, per_sample in [
        (
            "volume_render",
            lambda s, c: myop.volume_render(s, c, *intervals),
            render,
            [sigmas, colors],
            (20, 52),
        ),
        ("distortion_loss", lambda w: (myop.distortion_loss(w, *intervals),), distort, [weights], (4, 12)),
    ]:
        functions = {"myop": ours, "eager": plain}
        firsts = {key: lambda *args, f=function: f(*args)[0] for key, function in functions.items()}
        grad = torch.randn_like(firsts["myop"](*inputs))
        steps = {key: forward(function, *inputs) for key, function in firsts.items()}
        yield Row(f"{work} {name}", "forward", steps.pop("myop"), steps, read + per_sample[0] * len(ray_ids))
        steps = {key: every_gradient(function, inputs, grad) for key, function in firsts.items()}
        min_bytes = 2 * read + per_sample[1] * len(ray_ids)
        yield Row(f"{work} {name}", "forward + backward", steps.pop("myop"), steps, min_bytes)


def _march_every_step(
    origins: Tensor, directions: Tensor, occupancy: Tensor, aabb: Tensor, step: float
) -> Tensor:
    """All the steps of some rays at a time, in a cube. Gives the offsets."""
    t_near, t_far = reference.ray_aabb(origins, directions, aabb)
    steps = step * torch.arange(int((t_far - t_near).max() / step) + 1, device=origins.device)
    side = len(occupancy)
    scale = side / (aabb[3:] - aabb[:3])
    chunk = 1 << (15 if origins.is_cuda else 8)
    found = []
    tensors = ((origins - aabb[:3]) * scale, directions * scale, t_near, t_far)
    for origin, direction, near, far in zip(*(tensor.split(chunk) for tensor in tensors), strict=True):
        t = near[:, None] + (steps + step / 2)
        x, y, z = (
            torch.addcmul(origin[:, a, None], t, direction[:, a, None]).int().clamp(0, side - 1)
            for a in range(3)
        )
        kept = occupancy.view(-1).index_select(0, ((x * side + y) * side + z).flatten()).view_as(t) & (
            t < far[:, None]
        )
        ray_ids, index = kept.nonzero().unbind(1)
        t_starts = near[ray_ids] + steps[index]
        found.append((t_starts, t_starts + step, ray_ids, kept.sum(1)))
    *_, counts = (torch.cat(parts) for parts in zip(*found, strict=True))
    return functional.pad(counts.cumsum(0), (1, 0))


def _exits(origins: Tensor, directions: Tensor, aabb: Tensor) -> Tensor:
    """The usual slab test, with none of the care for rays along a face."""
    low, high = (aabb[:3] - origins) / directions, (aabb[3:] - origins) / directions
    t_near, t_far = torch.minimum(low, high).amax(1).clamp(min=0), torch.maximum(low, high).amin(1)
    return t_far.where(t_near <= t_far, 0)


def _march_rows(rays: int, with_ray_aabb: bool, device: torch.device) -> Iterator[Row]:
    """Rays from a sphere of radius 3, at a hollow ball in a grid of 128^3."""
    origins = 3 * functional.normalize(torch.randn(rays, 3, device=device), dim=1)
    directions = functional.normalize(torch.rand_like(origins) - 0.5 - origins, dim=1)
    centres = (torch.arange(128, device=device) + 0.5) / 64 - 1
    radii = torch.cartesian_prod(centres, centres, centres).norm(dim=1).view(128, 128, 128)
    aabb = torch.tensor([-1.0, -1, -1, 1, 1, 1], device=device)
    scene = (origins, directions, (radii - 0.6).abs() < 0.05, aabb, 2 * STEP)
    yield Row(
        f"march_rays {rays:,} rays",
        "forward",
        lambda: myop.march_rays(*scene)[3],
        {"eager": functools.partial(_march_every_step, *scene)},
        sum(tensor.nbytes for tensor in (*scene[:3], *myop.march_rays(*scene))),
    )
    if with_ray_aabb:
        plain = functools.partial(_exits, origins, directions, aabb)
        baselines: dict[str, Step] = (
            {"torch.compile": compiled(plain)} if device.type == "cuda" else {"eager": plain}
        )
        yield Row(
            f"ray_aabb {rays:,} rays",
            "forward",
            lambda: myop.ray_aabb(origins, directions, aabb)[1],
            baselines,
            32 * rays,
        )


def rows(device: torch.device, scale: float) -> Iterator[Row]:
    batches = [scaled(rays, scale) for rays in BATCHES]
    for rays in batches:
        yield from _packed_rows(f"{rays:,} rays", packed_counts(rays), device)
    # Most have a few samples, and one in a thousand has up to 4,000.
    shape = (scaled(1 << 20, scale),)
    uneven = torch.where(torch.rand(shape) < 1e-3, torch.randint(4001, shape), torch.randint(9, shape))
    yield from _packed_rows("2^20 uneven rays", uneven, device)
    for rays in batches:
        yield from _march_rows(rays, rays == batches[-1], device)
