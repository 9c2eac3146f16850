"""The table of operators. Each row gets every test in rules/."""

import pytest
import torch

from attention.rows import ATTENTION_ROWS
from boxes.rows import BOX_ROWS
from deform.rows import DEFORM_ROWS
from depth.rows import DEPTH_ROWS
from mlp.rows import MLP_ROWS
from points.rows import POINT_ROWS
from render.rows import RENDER_ROWS
from row import Row
from sparse.rows import SPARSE_ROWS
from voxels.rows import VOXEL_ROWS


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def points(count, reach=1.3):
    """Points in and around [-1, 1]^3."""
    return reach * (2 * torch.rand(count, 3, dtype=torch.float64) - 1)


def _trilinear_row(name, channels):
    return Row(
        name,
        lambda n: {"feats": normal(n, 8, channels), "points": points(n)},
        variant=f"{channels}",
        geometry=("points",),
        wrong=lambda feats, points: [
            ({"feats": feats[:4, :7, :2]}, "feats must be [N, 8, F], got [4, 7, 2]"),
            ({"feats": feats[0]}, f"feats must be [N, 8, F], got [8, {channels}]"),
            ({"points": points[:5]}, "points must be [N, 3] with N = 37, got [5, 3]"),
            ({"points": points[:, :2]}, "points must be [N, 3] with N = 37, got [37, 2]"),
            ({"feats": feats.long()}, "feats must be float32, float64, float16 or bfloat16, got int64"),
            ({"points": points.int()}, "points must be float32, float64, float16 or bfloat16, got int32"),
        ],
    )


def _grid_row(channels, padding, align_corners):
    return Row(
        "trilinear_grid",
        lambda n: {"grid": normal(4, 3, 5, channels), "points": points(n)},
        options={"padding": padding, "align_corners": align_corners},
        variant=f"{channels}-{padding}",
        geometry=("points",),
        wrong=lambda grid, points: [
            ({"grid": grid[..., 0]}, "grid must be [X, Y, Z, F], got [4, 3, 5]"),
            ({"grid": grid[:, :0, :, :1]}, "grid must have at least one cell on each axis, got [4, 0, 5, 1]"),
            ({"points": points[None, :, :2]}, "points must be [..., 3], got [1, 37, 2]"),
            ({"padding": "reflection"}, 'padding must be "zeros" or "border", got "reflection"'),
        ],
    )


TABLE = [
    Row(
        "myrelu",
        lambda n: {"self": normal(n, 7)},
        wrong=lambda self: [({"self": self > 0}, "a signed integer or uint8, got bool")],
    ),
    Row(
        "mymul",
        lambda n: {"self": normal(n, 7), "other": normal(n, 7)},
        wrong=lambda self, other: [
            ({"other": other[:2]}, "other must broadcast with self [37, 7], got [2, 7]")
        ],
    ),
    _trilinear_row("trilinear", channels=8),
    _trilinear_row("trilinear_interpolation", channels=3),
    _grid_row(channels=8, padding="zeros", align_corners=True),
    _grid_row(channels=3, padding="border", align_corners=False),
    Row(
        "bilinear_grid",
        lambda n: {"grid": normal(4, 5, 6), "points": points(2 * n)[:, :2].reshape(n, 2, 2)},
        geometry=("points",),
        wrong=lambda grid, points: [
            ({"grid": grid[None]}, "grid must be [X, Y, F], got [1, 4, 5, 6]"),
            ({"grid": grid[:, :0]}, "grid must have at least one cell on each axis, got [4, 0, 6]"),
            ({"points": points[0, 0, 0]}, "points must be [..., 2], got []"),
        ],
    ),
    *RENDER_ROWS,
    *MLP_ROWS,
    *DEPTH_ROWS,
    *DEFORM_ROWS,
    *ATTENTION_ROWS,
    *POINT_ROWS,
    *BOX_ROWS,
    *VOXEL_ROWS,
    *SPARSE_ROWS,
]


def for_rows(wanted=lambda row: True):
    return pytest.mark.parametrize("row", [row for row in TABLE if wanted(row)], ids=str)
