"""The portable forms of the interpolation operators."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from myop._onnx.common import constants, rows_at, working_type
from myop.reference._interpolate import hash_levels


def _on_own_axes(x: Tensor, y: Tensor, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """From each axis' two ends [..., 2] to shapes that broadcast to a cell's corners [..., 2, 2, 2]."""
    return x[..., :, None, None], y[..., None, :, None], z[..., None, None, :]


def _blend(corners: Tensor, fractions: Tensor) -> Tensor:
    """From [..., 8, F] and [..., 3] to [..., F]."""
    fractions = fractions.to(working_type(corners))
    x, y, z = _on_own_axes(*torch.stack([1 - fractions, fractions], -1).unbind(-2))
    return ((x * y * z).flatten(-3)[..., None] * corners).sum(corners.dim() - 2).to(corners.dtype)


def _cell_ends(position: Tensor) -> tuple[Tensor, Tensor]:
    """The vertices on either side [..., 2], and the fraction between them, which alone keeps a NaN."""
    cell = position.masked_fill(position.isnan(), 0).floor()
    return torch.stack([cell.long(), cell.long() + 1], -1), position - cell


def _clamped(values: Tensor, low: int, high: int) -> Tensor:
    """ONNX's Clip need not keep a NaN."""
    return values.where(values.isnan(), values.clamp(low, high))


def trilinear(feats: Tensor, points: Tensor) -> Tensor:
    return _blend(feats, (points.to(working_type(feats, points)) + 1) / 2)


def trilinear_grid(grid: Tensor, points: Tensor, padding: str, align_corners: bool) -> Tensor:
    vertices, inside, fractions = [], [], []
    for coordinate, size in zip(points.to(working_type(grid, points)).unbind(1), grid.shape, strict=False):
        unit = (coordinate + 1) / 2
        position = coordinate.where(
            coordinate.isinf(), unit * (size - 1) if align_corners else unit * size - 0.5
        )
        margin = 0 if padding == "border" else 2
        ends, fraction = _cell_ends(_clamped(position, -margin, size - 1 + margin))
        vertices.append(ends.clamp(0, size - 1))
        inside.append(vertices[-1] == ends)
        fractions.append(fraction)
    x, y, z = _on_own_axes(*vertices)
    corners = rows_at(grid.flatten(0, 2), ((x * grid.shape[1] + y) * grid.shape[2] + z).flatten(1))
    x, y, z = _on_own_axes(*inside)
    return _blend(corners.where((x & y & z).flatten(1)[..., None], 0), torch.stack(fractions, 1))


def hash_encode(
    table: Tensor,
    points: Tensor,
    levels: int,
    log2_table_size: int,
    base_resolution: int,
    per_level_scale: float,
) -> Tensor:
    layout = hash_levels(levels, log2_table_size, base_resolution, per_level_scale)
    scales, sides, rows = zip(*layout, strict=True)
    hashed = [side**3 > size for _, side, size in layout]

    # In float32, a fine level would be left with few bits of the fraction.
    points = _clamped(points.double(), 0, 1)
    ends, fractions = _cell_ends(constants(scales, points)[:, None] * points[:, None] + 0.5)

    def by_level(values: Sequence[int]) -> Tensor:
        return constants(values, ends)[:, None, None, None]

    x, y, z = _on_own_axes(*ends.unbind(2))
    y = y * by_level([2654435761 if mixed else side for mixed, side in zip(hashed, sides, strict=True)])
    z = z * by_level([805459861 if mixed else side**2 for mixed, side in zip(hashed, sides, strict=True)])
    # A hashed level has a power of two of rows, so the remainder also wraps to 32 bits.
    within = torch.where(by_level([int(mixed) for mixed in hashed]) > 0, x ^ y ^ z, x + y + z) % by_level(
        rows
    )
    index = within + by_level([0, *itertools.accumulate(rows[:-1])])
    return _blend(rows_at(table, index.flatten(2)), fractions).flatten(1)
