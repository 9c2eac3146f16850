"""The part of the table of operators for point clouds."""

import functools
import math

import torch

from row import Row, changed

_Row = functools.partial(Row, torch_func=False, order=1)
QUERIES = 11


def _normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def lattice(*shape, reach=16):
    """Points in eighths. Every type holds them exactly, and float32 their distances, of which many tie."""
    return torch.randint(-reach, reach + 1, (*shape, 3)).double() / 8


def _lengths(count):
    return torch.tensor([count, count - count // 3])


def _wrong_clouds(points, lengths=None, queries=None):
    wrong = [
        ({"points": points[0]}, "points must be [B, N, 3], got [37, 3]"),
        ({"points": points.long()}, "points must be float32, float64, float16 or bfloat16, got int64"),
        ({"points": points[:, :1].expand(-1, 2**30 + 1, -1)}, "points must have at most 2^30 points"),
    ]
    if lengths is not None:
        wrong += [
            ({"lengths": lengths[:1]}, "lengths must be [B] with B = 2, got [1]"),
            ({"lengths": lengths.float()}, "lengths must be int32 or int64, got float32"),
        ]
    if queries is None:
        return [*wrong, ({"count": -1}, "count must not be negative, got -1")]
    return [
        *wrong,
        ({"queries": queries[:1]}, "queries must be [B, M, 3] with B = 2, got [1, 11, 3]"),
        ({"k": -1}, "k must not be negative, got -1"),
    ]


def _wrong_lengths(lengths, **_):
    return [({"lengths": changed(lengths, 1, value)}, "lengths must lie in [0, 38)") for value in (-1, 38)]


def _taps(count, channels):
    return {"features": _normal(2, count, channels), "index": torch.randint(-1, count, (2, count, 5))}


def _wrong_taps(features, index, weights=None):
    wrong = [
        ({"features": features[0, :, :1]}, "features must be [B, N, C], got [37, 1]"),
        ({"index": index[:1]}, "index must be [B, M, K] with B = 2, got [1, 37, 5]"),
        ({"index": index.short()}, "index must be int32 or int64, got int16"),
    ]
    if weights is None:
        return wrong
    return [*wrong, ({"weights": weights[..., :2]}, "weights must be [B, M, K] with B = 2, M = 37, K = 5")]


_GatherRow = functools.partial(
    _Row,
    wrong=_wrong_taps,
    wrong_values=lambda index, **_: [
        ({"index": changed(index, 9, value)}, "index must lie in [-1, ") for value in (-2, 37)
    ],
)


def _gather_rows(channels):
    return [
        _GatherRow("group_points", lambda n: _taps(n, channels), variant=f"{channels}"),
        _GatherRow(
            "interpolate_points",
            lambda n: _taps(n, channels) | {"weights": _normal(2, n, 5)},
            variant=f"{channels}",
            geometry=("weights",),
        ),
    ]


_KnnRow = functools.partial(_Row, "knn", geometry=("points", "queries"), wrong=_wrong_clouds)

POINT_ROWS = [
    _Row(
        "farthest_point_sample",
        lambda n: {"points": lattice(2, n), "lengths": _lengths(n)},
        options={"count": 30},
        geometry=("points",),
        finite=("points",),  # distances of 1e30 overflow, and then tie
        order=0,
        wrong=_wrong_clouds,
        wrong_values=_wrong_lengths,
    ),
    _KnnRow(
        lambda n: {"points": _normal(2, n, 3), "queries": _normal(2, QUERIES, 3), "lengths": _lengths(n)},
        options={"k": 3},
        variant="3",
        wrong_values=_wrong_lengths,
    ),
    _KnnRow(
        lambda n: {"points": _normal(2, n, 3), "queries": _normal(2, QUERIES, 3)},
        options={"k": 5},
        variant="5",
    ),
    _Row(
        "ball_query",
        lambda n: {"points": lattice(2, n), "queries": lattice(2, QUERIES), "lengths": _lengths(n)},
        options={"radius": 1.5, "k": 6},
        geometry=("points", "queries"),
        order=0,
        wrong=lambda **clouds: [
            *_wrong_clouds(**clouds),
            *(({"radius": radius}, "radius must be at least 0") for radius in (-1.0, math.nan)),
        ],
        wrong_values=_wrong_lengths,
    ),
    *_gather_rows(channels=3),
    *_gather_rows(channels=24),
]
