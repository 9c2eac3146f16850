"""Rows for hash_encode, with the grid of Instant-NGP. Backward means the gradient to the table."""

from collections.abc import Iterator

import torch
from torch import Tensor

import myop
from bench.interpolate import dtype_name, eikonal_rows, ray_points
from bench.rows import Row, compiled, forward, forward_backward
from myop.reference._interpolate import hash_levels

LAYOUT = (16, 19, 16, 1.3819129)
LEVELS = hash_levels(*LAYOUT)


def _ours(table: Tensor, points: Tensor) -> Tensor:
    return myop.hash_encode(table, points, *LAYOUT)


def _plain(table: Tensor, points: Tensor) -> Tensor:
    """A level at a time, with its eight corners in one gather. The gradient is summed in float32."""
    blends = []
    parts = table.float().split([rows for _, _, rows in LEVELS])
    for part, (scale, side, rows) in zip(parts, LEVELS, strict=True):
        position = scale * points + 0.5
        cell = position.detach().floor()
        x, y, z = torch.stack([cell, cell + 1], 2).long().unbind(1)
        x, y, z = x[:, :, None, None], y[:, None, :, None], z[:, None, None, :]
        dense = side**3 <= rows
        row = (
            (x + y * side + z * side**2) % rows
            if dense
            else (x ^ y * 2654435761 ^ z * 805459861) & (rows - 1)
        )
        u, v, w = torch.stack([cell + 1 - position, position - cell], 2).unbind(1)
        weights = u[:, :, None, None] * v[:, None, :, None] * w[:, None, None, :]
        corners = part.index_select(0, row.flatten()).view(len(points), 8, -1)
        blends.append((weights.view(-1, 8, 1) * corners).sum(1))
    return torch.cat(blends, 1).to(table.dtype)


def rows(device: torch.device) -> Iterator[Row]:
    along_rays = (ray_points(1 << 14).to(device) + 1) / 2
    table = torch.randn(sum(rows for _, _, rows in LEVELS), 2, device=device)
    baselines = {"torch.compile": compiled(_plain)} if device.type == "cuda" else {"eager": _plain}
    for dtype, order, points in [
        (torch.float16, "rays", along_rays),
        (torch.float32, "rays", along_rays),
        (torch.float32, "scattered", torch.rand_like(along_rays)),
    ]:
        work = f"hash_encode {dtype_name(dtype)}, {order}"
        inputs = (table.to(dtype), points)
        grad = torch.randn(len(points), 2 * len(LEVELS), dtype=dtype, device=device)
        one_pass = inputs[0].nbytes + points.nbytes + grad.nbytes
        steps = {name: forward(function, *inputs) for name, function in baselines.items()}
        yield Row(work, "forward", forward(_ours, *inputs), steps, one_pass)
        steps = {name: forward_backward(function, inputs, grad) for name, function in baselines.items()}
        yield Row(work, "forward + backward", forward_backward(_ours, inputs, grad), steps, 2 * one_pass)
    yield from eikonal_rows(
        "hash_encode float32, a quarter of the rays", _ours, _plain, table / 1000, along_rays[: 1 << 18]
    )
