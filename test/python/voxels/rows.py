"""The part of the table of operators for voxels and segments."""

import functools
import math

import torch

from row import Row, changed, uneven_offsets, wrong_offsets

_Row = functools.partial(Row, torch_func=False, order=1)
SEGMENTS = 9
BOUNDS = [-1.5, -1.0, -1.0, 1.5, 1.0, 2.0]


def _segments(count, channels, ordered):
    positions = 2 * count if ordered else count
    arguments = {
        "values": torch.randn(count, channels, dtype=torch.float64),
        "offsets": uneven_offsets(positions, SEGMENTS),
    }
    return arguments | ({"order": torch.randint(max(count, 1), (positions,))} if ordered else {})


def _wrong_segments(values, offsets, order=None):
    return [
        ({"values": values[:, 0]}, "values must be [N, C], got [37]"),
        ({"offsets": offsets[:0]}, "offsets must start with 0, got an empty tensor"),
        ({"order": offsets[None]}, "order must be [P], got [1, 10]"),
    ]


def _wrong_values(values, offsets, order=None):
    rows = [] if order is None else [-1, 37]
    return wrong_offsets(offsets) + [
        ({"order": changed(order, 5, row)}, "order must lie in [0, 37)") for row in rows
    ]


def _reduce_row(reduce, channels, ordered):
    return _Row(
        "segment_reduce",
        lambda n: _segments(n, channels, ordered),
        options={"reduce": reduce},
        variant=reduce,
        wrong=lambda **given: [*_wrong_segments(**given), ({"reduce": "prod"}, '"max" or "min", got "prod"')],
        wrong_values=_wrong_values if reduce == "max" else lambda **_: [],
    )


VOXEL_ROWS = [
    _Row(
        "voxelize",
        # In eighths, which every type holds exactly.
        lambda n: {"points": torch.randint(-12, 14, (n, 4)).double() / 8, "offsets": uneven_offsets(n, 4)},
        options={"voxel_size": [0.5, 0.25, 1.0], "bounds": BOUNDS, "max_voxels": 100},
        geometry=("points",),
        order=0,
        sync=True,
        wrong=lambda points, offsets: [
            ({"points": points[:, :2]}, "points must be [N, 3 or more], got [37, 2]"),
            ({"voxel_size": [1.0, 0.0, 1.0]}, "voxel_size must be three positive numbers"),
            ({"bounds": [*BOUNDS[:5], math.inf]}, "bounds must be six finite numbers"),
            ({"bounds": BOUNDS[::-1]}, "bounds must hold from 1 to 2^31 - 1 voxels on each axis"),
            ({"voxel_size": [1e-8] * 3}, "fewer than 2^63 in all clouds"),
            ({"max_voxels": -1}, "max_voxels must not be negative, got -1"),
        ],
        wrong_values=lambda points, offsets: wrong_offsets(offsets),
    ),
    _reduce_row("mean", channels=8, ordered=True),
    _reduce_row("max", channels=3, ordered=True),
    _reduce_row("min", channels=20, ordered=False),
    _Row(
        "segment_pad",
        lambda n: _segments(n, 4, ordered=True),
        options={"size": 5},
        wrong=lambda **given: [
            *_wrong_segments(**given),
            ({"size": -1}, "size must not be negative, got -1"),
        ],
        wrong_values=_wrong_values,
    ),
]
