"""The part of the table of operators for point clouds."""

import dataclasses
import functools
import math

import torch

from row import Row, changed, uneven_offsets, wrong_offsets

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
        ({"points": points[0, 0]}, "points must be [B, N, 3], got [3]"),
        ({"points": points.long()}, "points must be float32, float64, float16 or bfloat16, got int64"),
        ({"points": points[:, :1].expand(-1, 2**30 + 1, -1)}, "points must have at most 2^30 points"),
    ]
    if lengths is not None:
        wrong += [
            ({"points": points[0]}, "with lengths, points must be [B, N, 3], got [37, 3]"),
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


def _ragged(count, draw):
    return {
        "points": draw(count),
        "queries": draw(QUERIES),
        "offsets": uneven_offsets(count, 4),
        "query_offsets": torch.tensor([0, 2, 7, 7, QUERIES]),
    }


def _wrong_ragged(names):
    """From the names of the points, of their offsets, and of those that go with them."""
    points, offsets, other = names
    return lambda **given: [
        ({points: given[points][:, :2]}, f"{points} must be [N, 3], got [37, 2]"),
        ({other: None}, f"{offsets} and {other} must be given together"),
        ({other: given[other][:3]}, f"{other} must be [B + 1] with B + 1 = 5, got [3]"),
        ({offsets: given[offsets][:0]}, f"{offsets} must start with 0, got an empty tensor"),
    ]


def _ragged_row(name, make, names, **settings):
    return _Row(
        name,
        make,
        variant="ragged",
        wrong=_wrong_ragged(names),
        wrong_values=lambda **given: [
            case for name in names[1:] for case in wrong_offsets(given[name], name)
        ],
        **settings,
    )


def voxel_table(count, shape=(2, 4, 5, 6)):
    """Arguments of voxel_query. Some queries lie off the table."""
    cells = torch.randint(-2, 7, (QUERIES, 4))
    cells[:, 0] = torch.arange(QUERIES) % shape[0]
    cells[0, 1:] = 0
    table = torch.randint(-1, count, shape).masked_fill(torch.rand(shape) < 0.5, -1)
    return {"points": lattice(count), "table": table, "queries": lattice(QUERIES), "query_cells": cells}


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


def _flat_gather_rows(channels):
    def flat(row):
        return dataclasses.replace(
            row,
            make=lambda n: {name: tensor[0] for name, tensor in row.make(n).items()},
            variant="flat",
            wrong=lambda features, **_: [
                ({"features": features[None]}, "features must be [N, C], got [1, 37, 8]")
            ],
        )

    return map(flat, _gather_rows(channels))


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
    _ragged_row(
        "farthest_point_sample",
        lambda n: {
            "points": lattice(n),
            "offsets": uneven_offsets(n, 4),
            "sample_offsets": torch.tensor([0, 2, 21, 21, 30]),
        },
        ("points", "offsets", "sample_offsets"),
        options={"count": 30},
        geometry=("points",),
        finite=("points",),
        order=0,
    ),
    _ragged_row(
        "knn",
        # gradcheck cannot take the distance to a missing neighbour, so only clouds with points have queries.
        lambda n: (
            _ragged(n, lambda count: _normal(count, 3))
            | {"query_offsets": torch.tensor([0, 0, 7, 7, QUERIES])}
        ),
        ("points", "offsets", "query_offsets"),
        options={"k": 1},
        geometry=("points", "queries"),
    ),
    _ragged_row(
        "ball_query",
        lambda n: _ragged(n, lattice),
        ("points", "offsets", "query_offsets"),
        options={"radius": 1.5, "k": 6},
        geometry=("points", "queries"),
        order=0,
    ),
    _Row(
        "chamfer_distance",
        lambda n: {"a": _normal(2, n, 3), "b": _normal(2, QUERIES, 3)},
        geometry=("a", "b"),
        spreads=("a", "b"),
        wrong=lambda a, b: [
            ({"a": a[..., :2]}, "a must be [B, N, 3], got [2, 37, 2]"),
            ({"b": b[0]}, "b must be [B, M, 3] with B = 2, got [11, 3]"),
            (
                dict.fromkeys(["a_offsets", "b_offsets"], a.new_zeros(3).long()),
                "with offsets, a must be [N, 3]",
            ),
        ],
    ),
    _ragged_row(
        "chamfer_distance",
        lambda n: dict(
            zip(
                ["a", "b", "a_offsets", "b_offsets"],
                _ragged(n, lambda count: _normal(count, 3)).values(),
                strict=True,
            )
        ),
        ("a", "a_offsets", "b_offsets"),
        geometry=("a", "b"),
        spreads=("a", "b"),
    ),
    _Row(
        "voxel_query",
        voxel_table,
        options={"reach": [1, 2, 3], "radius": 2.0, "k": 6},
        geometry=("points", "queries"),
        order=0,
        wrong=lambda points, table, queries, query_cells: [
            ({"points": points[None]}, "points must be [N, 3], got [1, 37, 3]"),
            ({"table": table[0]}, "table must be [B, Z, Y, X], got [4, 5, 6]"),
            ({"query_cells": query_cells[:, 1:]}, "query_cells must be [M, 4] with M = 11, got [11, 3]"),
            ({"reach": [1, -1, 1]}, "reach must be three numbers that are not negative"),
            ({"radius": math.nan}, "radius must be at least 0"),
            ({"k": -1}, "k must not be negative, got -1"),
        ],
        wrong_values=lambda table, query_cells, **_: [
            *(({"table": changed(table, 0, row)}, "table must lie in [-1, N)") for row in (-2, 37)),
            *(
                ({"query_cells": changed(query_cells, 4, cloud)}, "query_cells must lie in [0, B)")
                for cloud in (-1, 2)
            ),
        ],
    ),
    *_flat_gather_rows(channels=8),
    *_gather_rows(channels=3),
    *_gather_rows(channels=24),
]
