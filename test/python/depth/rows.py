"""The depth family's part of the table of operators. The count is that of the images."""

import functools
import math

import torch

from row import Row

_Row = functools.partial(Row, geometry=("depth",), order=1, torch_func=False)


def _normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def _images(count, channels):
    return {"input": _normal(count, channels, 4, 3), "depth": _normal(count, 1, 4, 3)}


def _wrong_images(input, depth):
    return [
        ({"input": input[0]}, "input must be [B, C, H, W], got ["),
        ({"depth": depth[:, 0]}, "depth must be [B, 1, H, W] with B = 37, H = 4, W = 3, got [37, 4, 3]"),
        (
            {"depth": depth[:, :, :2]},
            "depth must be [B, 1, H, W] with B = 37, H = 4, W = 3, got [37, 1, 2, 3]",
        ),
        ({"depth": depth.int()}, "depth must be float32, float64, float16 or bfloat16, got int32"),
        ({"input": input[:, :, :0], "depth": depth[:, :, :0]}, "input must have at least one row"),
        ({"stride": [1, 0]}, "stride must be at least 1 and below 2^30, got [1, 0]"),
        ({"stride": 2**40}, "stride must be at least 1 and below 2^30"),
        ({"stride": [1, 1, 1]}, "stride must be one number or two, got [1, 1, 1]"),
        ({"padding": -1}, "padding must be at least 0"),
        *(({"alpha": alpha}, "alpha must be a finite float32") for alpha in (-1.0, math.nan, math.inf, 1e39)),
    ]


def _wrong_convolution(input, depth, weight, bias):
    return [
        *_wrong_images(input, depth),
        ({"weight": weight[0]}, "weight must be [O, C / groups, kH, kW], got ["),
        ({"weight": weight[:0]}, "weight must not be empty"),
        ({"weight": weight.half()}, "weight must be float32 like input, got float16"),
        ({"input": input[:, 1:]}, f"input must have {input.shape[1]} channels for weight"),
        ({"bias": bias[1:]}, f"bias must be [O] with O = {len(weight)}, got [{len(weight) - 1}]"),
        ({"bias": bias.double()}, "bias must be float32 like input, got float64"),
        ({"groups": 0}, "groups must be positive, got 0"),
        ({"groups": 7}, f"groups must divide weight's {len(weight)} output channels, got 7"),
        ({"dilation": 0}, "dilation must be at least 1"),
        ({"dilation": 4, "padding": 1}, "a window spans 9 rows, but input has only 6 with its padding"),
        ({"padding": 2**29}, "input must have sides below 2^30 with their padding"),
    ]


def convolution_row(variant, inputs, outputs, kernel, **options):
    group_inputs = inputs // options.get("groups", 1)
    return _Row(
        "depthconv",
        lambda n: (
            _images(n, inputs)
            | {"weight": _normal(outputs, group_inputs, *kernel) / 4, "bias": _normal(outputs)}
        ),
        options=options,
        variant=variant,
        lowered=("input", "weight", "bias"),
        spreads=("weight",),  # a tap in the padding gathers 0, and still meets its weight
        roundings=3,
        wrong=_wrong_convolution,
    )


DEPTH_ROWS = [
    convolution_row("dense", 8, 16, (3, 3), padding=[1, 1], alpha=0.7),
    convolution_row("depthwise", 6, 6, (3, 2), stride=[2, 1], padding=[2, 0], dilation=[1, 2], groups=6),
    _Row(
        "depth_avg_pool",
        lambda n: _images(n, 8),
        options={"kernel_size": [3, 2], "stride": [2, 1], "padding": [1, 1], "alpha": 1.3},
        wrong=lambda input, depth: [
            *_wrong_images(input, depth),
            ({"kernel_size": 0}, "kernel_size must be at least 1"),
            ({"padding": 2}, "padding must be at most half of kernel_size [3, 2], got [2, 2]"),
            ({"kernel_size": [3, 6]}, "a window spans 6 columns, but input has only 5 with its padding"),
        ],
    ),
]
