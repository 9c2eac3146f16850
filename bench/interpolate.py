"""Rows for trilinear and trilinear_grid. Backward means the gradient to the features."""

import functools
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

import myop
from bench.rows import Row, Step, compiled, forward, forward_backward, scaled
from myop import reference

Interpolate = Callable[[Tensor, Tensor], Tensor]


def ray_points(rays: int, samples: int = 64) -> Tensor:
    """Points in [-1, 1], in the order of a NeRF batch: 1024 steps would cross the volume's diagonal."""
    origins = torch.empty(rays, 1, 3).uniform_(-0.6, 0.6)
    directions = functional.normalize(torch.randn(rays, 1, 3), dim=2)
    distances = torch.arange(samples).view(1, -1, 1) * (2 * 3**0.5 / 1024)
    return (origins + distances * directions).flatten(0, 1)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _weights(points: Tensor) -> Tensor:
    x, y, z = torch.stack([1 - points, 1 + points], 2).div(2).unbind(1)
    return (x[:, :, None, None] * y[:, None, :, None] * z[:, None, None, :]).flatten(1)


def _weighted_sum(feats: Tensor, points: Tensor) -> Tensor:
    return (feats * _weights(points)[:, :, None]).sum(1).to(feats.dtype)


def _eight_terms(feats: Tensor, points: Tensor) -> Tensor:
    x, y, z = (((1 - axis) / 2, (1 + axis) / 2) for axis in points.split(1, dim=1))
    terms = [x[c // 4] * y[c // 2 % 2] * z[c % 2] * feats[:, c] for c in range(8)]
    return functools.reduce(torch.add, terms).to(feats.dtype)


def _trilinear_rows(count: int, channels: int, dtype: torch.dtype, device: torch.device) -> Iterator[Row]:
    feats = torch.randn(count, 8, channels, dtype=dtype, device=device)
    points = torch.empty(count, 3, device=device).uniform_(-1, 1)
    grad = torch.randn(count, channels, dtype=dtype, device=device)
    ready_weights = _weights(points).to(dtype)[:, None]
    baselines: dict[str, Interpolate] = {
        "torch.compile": compiled(_eight_terms),
        "bmm, weights ready": lambda feats, _: torch.bmm(ready_weights, feats).squeeze(1),
    }
    work = f"trilinear {count:,} x {channels} {dtype_name(dtype)}"
    one_pass = feats.nbytes + points.nbytes + grad.nbytes
    yield Row(
        work,
        "forward",
        forward(myop.trilinear, feats, points),
        {name: forward(function, feats, points) for name, function in baselines.items()},
        one_pass,
    )
    yield Row(
        work,
        "forward + backward",
        forward_backward(myop.trilinear, (feats, points), grad),
        {name: forward_backward(function, (feats, points), grad) for name, function in baselines.items()},
        2 * one_pass,
    )


def _grid_sample(grid: Tensor, zyx: Tensor) -> Tensor:
    """zyx is [B, 1, 1, M, 3]; the result is [B, M, F], as a view."""
    volume = grid.permute(3, 0, 1, 2).expand(len(zyx), -1, -1, -1, -1)
    return functional.grid_sample(volume, zyx, align_corners=True).flatten(2).mT


def _touched_bytes(grid: Tensor, points: Tensor) -> int:
    one_channel = torch.ones_like(grid[..., :1], dtype=torch.float32, requires_grad=True)
    (touched,) = torch.autograd.grad(myop.trilinear_grid(one_channel, points).sum(), one_channel)
    return int(touched.count_nonzero()) * grid[0, 0, 0].nbytes


def _grid_rows(side: int, channels: int, rays: int, scattered: bool, device: torch.device) -> Iterator[Row]:
    grid = torch.randn(side, side, side, channels, device=device)
    points = (2 * torch.rand(64 * rays, 3) - 1 if scattered else ray_points(rays)).to(device)
    grad = torch.randn(len(points), channels, device=device)

    # grid_sample gets its inputs and its gradient in the layouts that it likes, at no cost.
    zyx = points.flip(1).view(1, 1, 1, -1, 3)
    its_grad = grad.T.contiguous().T[None]
    layouts = {
        "grid_sample, channels-last": grid,
        "grid_sample": grid.permute(3, 0, 1, 2).contiguous().permute(1, 2, 3, 0),
    }
    forwards = {name: forward(_grid_sample, layout, zyx) for name, layout in layouts.items()}
    if device.type == "cpu":
        # Its threads share out only the batch. Backward, that would make a gradient grid for each.
        batches = math.gcd(len(points), torch.get_num_threads())
        forwards["grid_sample, points as a batch"] = forward(
            _grid_sample, grid, zyx.view(batches, 1, 1, -1, 3)
        )

    work = f"trilinear_grid {side}^3 x {channels}, {'scattered' if scattered else 'rays'}"
    sampled = _touched_bytes(grid, points) + points.nbytes + grad.nbytes
    yield Row(work, "forward", forward(myop.trilinear_grid, grid, points), forwards, sampled)
    yield Row(
        work,
        "forward + backward",
        forward_backward(myop.trilinear_grid, (grid, points), grad),
        {name: forward_backward(_grid_sample, (layout, zyx), its_grad) for name, layout in layouts.items()},
        sampled + grid.nbytes + points.nbytes + grad.nbytes,
    )


def _eikonal_loss(normals: Tensor) -> Tensor:
    return (normals.norm(dim=1) - 1).square().mean()


def _eikonal_gradient(function: Interpolate, values: Tensor, points: Tensor) -> Tensor:
    """The gradient to the values of a loss on the gradient to the points."""
    field = function(values, points)
    (normals,) = torch.autograd.grad(field, points, field.new_ones(()).expand(field.shape), create_graph=True)
    return torch.autograd.grad(_eikonal_loss(normals), values)[0]


def eikonal_rows(
    work: str, ours: Interpolate, plain: Interpolate, values: Tensor, points: Tensor
) -> Iterator[Row]:
    def loss(values: Tensor, points: Tensor) -> Tensor:
        return _eikonal_loss(torch.func.grad(lambda at: plain(values, at).sum())(points))

    read_bytes = _touched_bytes(values, points) if values.dim() == 4 else values.nbytes
    leaves = values.detach().requires_grad_(), points.detach().requires_grad_()
    baselines: dict[str, Step] = {
        "eager": functools.partial(_eikonal_gradient, plain, *leaves),
        "torch.compile": forward_backward(compiled(loss), (values, points), None),
    }
    for mode, gradient in [("eager", _eikonal_gradient), ("compiled", compiled(_eikonal_gradient))]:
        yield Row(
            work,
            f"eikonal, {mode}",
            functools.partial(gradient, ours, *leaves),
            baselines,
            read_bytes + values.nbytes + points.nbytes,
            tolerance=2e-2,  # the gradient jumps at a cell's face, and rounding puts a point on either side
        )


def rows(device: torch.device, scale: float) -> Iterator[Row]:
    rays = scaled(1 << 14, scale)
    yield from _trilinear_rows(scaled(1 << 16, scale), 256, torch.float32, device)
    yield from _trilinear_rows(scaled(1 << 20, scale), 32, torch.bfloat16, device)
    for count, channels in [(1 << 20, 12), (1 << 22, 4), (1 << 22, 3), (1 << 23, 1)]:
        yield from _trilinear_rows(scaled(count, scale), channels, torch.float32, device)
    for side, channels, scattered in [
        (160, 12, False),
        (128, 32, False),
        (256, 3, False),
        (256, 1, False),
        (160, 12, True),
    ]:
        yield from _grid_rows(side, channels, rays, scattered, device)

    points = ray_points(rays).to(device)
    for count, channels in [(4 * rays, 256), (64 * rays, 1)]:
        feats = torch.randn(count, 8, channels, device=device)
        work = f"trilinear {count:,} x {channels} float32"
        yield from eikonal_rows(work, myop.trilinear, _weighted_sum, feats, points[:count])
    for side, channels in [(160, 12), (256, 1)]:
        grid = torch.randn(side, side, side, channels, device=device)
        work = f"trilinear_grid {side}^3 x {channels}, rays"
        yield from eikonal_rows(work, myop.trilinear_grid, reference.trilinear_grid, grid, points)
