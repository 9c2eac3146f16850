"""The part of the table of operators for sparse convolution."""

import functools

import torch

import myop
from row import Row, changed

_Row = functools.partial(Row, torch_func=False, order=1)
GRID = {"shape": [40, 41, 42], "batch_size": 2}
STRIDED = {"kernel_size": [3], "stride": [2], "padding": [1]}


def _normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def random_sites(count, side=None):
    """In a corner of two grids, so close that some repeat. Every tenth row is padding."""
    side = side or int(count ** (1 / 3)) + 1
    indices = torch.cat([torch.randint(2, (count, 1)), torch.randint(side, (count, 3))], 1)
    indices[9::10, 0] = -1
    return indices


def random_map(count, strided):
    """Its sizes follow from the count alone."""
    if strided:
        return myop.padded_strided_map(random_sites(count), **GRID, capacity=count + 60, **STRIDED)[1:]
    neighbors, plan = myop.submanifold_map(random_sites(count), **GRID, kernel_size=[3])
    return neighbors, None, plan


def _wrong_geometry(indices):
    return [
        ({"indices": indices[:, :3]}, "indices must be [N, 4], got [37, 3]"),
        ({"indices": indices.float()}, "indices must be int32 or int64, got float32"),
        ({"shape": [4] * 5}, "shape must have one to four axes"),
        ({"kernel_size": [3, 3]}, "kernel_size must be one number from 1 to 2^29, or one for each of 3 axes"),
        ({"kernel_size": [129]}, "kernel_size must have at most 2^20 taps"),
        ({"dilation": [0]}, "dilation must be one number from 1 to 2^29"),
    ]


def _wrong_sites(indices):
    bad = [(0, 2), (0, -2), (1, 40), (3, -1)]
    return [
        ({"indices": changed(indices, *change)}, "indices must lie within batch_size and shape")
        for change in bad
    ]


def _sites(count):
    return {"indices": random_sites(count)}


_MapRow = functools.partial(_Row, order=0, opaque=True, wrong=_wrong_geometry, wrong_values=_wrong_sites)


def _wrong_layer(features, weight, neighbors, plan, **_):
    return [
        ({"features": features[:, 1:]}, f"features must have {features.shape[1]} channels for weight"),
        ({"weight": weight[:, 0, 0, 0]}, "weight must be [O, *kernel, C / groups] with one to four axes"),
        ({"weight": weight[:, :1]}, "taps = 9, got"),
        ({"weight": weight.double()}, "weight must be float32 like features, got float64"),
        ({"neighbors": neighbors.long()}, "neighbors must be int32, as its map made it"),
        ({"plan": plan[None]}, "plan must be [words]"),
        ({"groups": 7}, "groups must divide weight's"),
        ({"bias": weight[:1, 0, 0, 0, 0]}, "bias must be [O] with O = "),
        ({"residual": features[:2]}, "residual must be [M, O] with M = "),
    ]


def convolution_row(variant, inputs, outputs, strided=False, extras=(), **options):
    table = "reverse" if options.get("inverse") else "neighbors"

    def make(count):
        neighbors, reverse, plan = random_map(count, strided)
        sources, rows = (len(neighbors), count) if options.get("inverse") else (count, len(neighbors))
        arguments = {
            "features": _normal(sources, inputs),
            "weight": _normal(outputs, 3, 3, 3, inputs // options.get("groups", 1)) / 8,
            "neighbors": neighbors,
            "reverse": reverse,
            "plan": plan,
            "bias": _normal(outputs) if "bias" in extras else None,
            "residual": _normal(rows, outputs) if "residual" in extras else None,
        }
        return {name: tensor for name, tensor in arguments.items() if tensor is not None}

    return _Row(
        "sparse_conv",
        make,
        options=options if strided else options | {"reverse": None},
        variant=variant,
        lowered=("features", "weight", *extras),
        finite=("weight",),  # tensor cores multiply it by the zeros of missing neighbours
        roundings=2,  # the gradients of a repeated site are summed first
        wrong=_wrong_layer,
        wrong_values=lambda **given: [
            *(
                ({table: changed(given[table], 30, entry)}, "must lie in [-2, ")
                for entry in (-3, len(given["features"]))
            ),
        ],
    )


def _pool_row(reduce, channels):
    return _Row(
        "sparse_pool",
        lambda n: {"features": _normal(n, channels), "neighbors": random_map(n, strided=True)[0].long()},
        options={"reduce": reduce},
        variant=reduce,
        wrong=lambda features, neighbors: [
            ({"neighbors": neighbors[0]}, "neighbors must be [M, taps], got [27]"),
            ({"reduce": "avg"}, 'reduce must be "sum", "mean", "max" or "min", got "avg"'),
        ],
        wrong_values=lambda features, neighbors: [
            ({"neighbors": changed(neighbors, 3, 37)}, "neighbors must lie in [-2, 37)")
        ],
    )


SPARSE_ROWS = [
    _MapRow(
        "submanifold_map",
        _sites,
        options=GRID | {"kernel_size": [3]},
        wrong=lambda indices: [
            *_wrong_geometry(indices),
            ({"kernel_size": [3, 2, 3]}, "kernel_size must be odd"),
        ],
    ),
    _MapRow(
        "strided_map",
        _sites,
        options=GRID | STRIDED,
        sync=True,
        wrong=lambda indices: [
            *_wrong_geometry(indices),
            ({"output_padding": [1]}, "output_padding must be 0 unless transposed"),
            ({"kernel_size": [43]}, "the result's shape must be from 1 to 2^29 on each axis"),
            ({"shape": [2**29] * 3}, "with fewer than 2^63 sites in the batch"),
        ],
    ),
    _MapRow(
        "padded_strided_map",
        lambda n: {"indices": random_sites(n, side=4)},
        options=GRID | {"capacity": 1100, "kernel_size": [2], "stride": [2], "transposed": True},
        wrong_values=lambda indices: [
            *_wrong_sites(indices),
            ({"capacity": 9}, "must fit the capacity of 9"),
        ],
    ),
    convolution_row("submanifold", 16, 24, extras=("bias", "residual"), relu=True),
    convolution_row("strided", 6, 10, strided=True, extras=("bias",), groups=2),
    convolution_row("inverse", 40, 48, strided=True, inverse=True),
    _pool_row("max", channels=8),
    _pool_row("mean", channels=5),
]
