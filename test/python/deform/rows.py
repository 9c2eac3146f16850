"""The deformable family's part of the table of operators. The count is that of the images."""

import functools

import torch

from row import Row, changed

_Row = functools.partial(Row, order=1, torch_func=False)


def _normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def convolution_arguments(batch, channels, size, kernel, groups=1, offset_groups=1, **options):
    """`channels` is (in, out), and each option a pair."""
    plain = torch.empty(1, 1, *size, device="meta"), torch.empty(1, 1, *kernel, device="meta")
    windows = torch.conv2d(*plain, **options).shape[2:]
    samples = offset_groups * kernel[0] * kernel[1]
    return {
        "input": _normal(batch, channels[0], *size),
        "offset": 1.5 * _normal(batch, 2 * samples, *windows),
        "weight": _normal(channels[1], channels[0] // groups, *kernel) / 4,
        "bias": _normal(channels[1]),
        "mask": _normal(batch, samples, *windows).sigmoid(),
    }


def _wrong_convolution(input, offset, weight, bias=None, mask=None):
    taps, outputs = weight[0, 0].numel(), len(weight)
    samples = offset.shape[1] // 2
    return [
        ({"input": input[0]}, "input must be [B, C, H, W], got ["),
        ({"input": input[:, 1:]}, f"input's channels must be a multiple of weight's {weight.shape[1]}"),
        ({"input": input[:, :0]}, "input's channels must be a multiple of"),
        (
            {"input": input.repeat(1, 7, 1, 1)},
            f"groups, which must divide weight's {outputs} output channels",
        ),
        ({"input": input[:, :, :0]}, "input must have at least one row"),
        ({"weight": weight[:0]}, "weight must not be empty"),
        ({"weight": weight.half()}, "weight must be float32 like input, got float16"),
        ({"bias": input.new_ones(outputs + 1)}, f"bias must be [O] with O = {outputs}, got [{outputs + 1}]"),
        ({"offset": offset[1:]}, "offset must be [B, 2 G kH kW, H', W'] with B = 37"),
        ({"offset": offset[..., 1:]}, "offset must be [B, 2 G kH kW, H', W']"),
        ({"offset": offset[:, 1:]}, f"offset's channels must be a multiple of 2 kH kW = {2 * taps}"),
        ({"offset": offset[:, :0]}, "offset's channels must be a multiple of"),
        ({"offset": offset.repeat(1, 7, 1, 1)}, "offset groups, which must divide input's"),
        ({"offset": offset.long()}, "offset must be float32, float64, float16 or bfloat16, got int64"),
        ({"mask": offset}, f"mask must be [B, G kH kW, H', W'] with B = 37, G kH kW = {samples}"),
        ({"mask": offset[:, :samples] > 0}, "mask must be float32, float64, float16 or bfloat16, got bool"),
        ({"stride": [1, 0]}, "stride must be at least 1"),
        ({"padding": -1}, "padding must be at least 0"),
        ({"dilation": 9}, "rows, but input has only"),
    ]


def _convolution_row(variant, channels, kernel, groups=1, offset_groups=1, without=(), **options):
    def make(count):
        arguments = convolution_arguments(count, channels, (4, 3), kernel, groups, offset_groups, **options)
        return {name: tensor for name, tensor in arguments.items() if name not in without}

    return _Row(
        "deform_conv2d",
        make,
        options=options,
        variant=variant,
        geometry=tuple(name for name in ("offset", "mask") if name not in without),
        lowered=("input", "weight", "bias"),
        spreads=("weight",),  # a sample outside the image is 0, and still meets its weight
        roundings=3,
        wrong=_wrong_convolution,
    )


def attention_arguments(batch, queries, heads, size, shapes, points):
    shapes = torch.tensor(shapes).view(-1, 2)
    samples = batch, queries, heads, len(shapes), points
    return {
        "value": _normal(batch, int(shapes.prod(1).sum()), heads, size),
        "shapes": shapes,
        "locations": 1.4 * torch.rand(*samples, 2, dtype=torch.float64) - 0.2,
        "weights": _normal(*samples),
    }


def _wrong_attention(value, shapes, locations, weights):
    return [
        ({"value": value.flatten(2)}, "value must be [B, S, H, D], got ["),
        ({"value": value[:, :1].expand(-1, 2**30 + 1, -1, -1)}, "value must have at most 2^30 pixels"),
        ({"shapes": shapes.flatten()}, "shapes must be [L, 2], got [6]"),
        ({"shapes": shapes.float()}, "shapes must be int32 or int64, got float32"),
        ({"shapes": shapes[:1]}, "locations must be [B, Q, H, L, P, 2] with B = 37, H = 4, L = 1"),
        ({"locations": locations[..., :1]}, "locations must be [B, Q, H, L, P, 2]"),
        ({"weights": weights[..., 1:]}, "weights must be [B, Q, H, L, P] with B = 37, Q = 5"),
        ({"weights": weights.int()}, "weights must be float32, float64, float16 or bfloat16, got int32"),
    ]


def _wrong_shapes(shapes, **_):
    wrong = [changed(shapes, 3, 4), changed(shapes, 0, 2), -shapes, changed(shapes, 1, 2**62)]
    return [({"shapes": each}, "shapes must hold heights and widths whose products add up") for each in wrong]


def _attention_row(size):
    return _Row(
        "deform_attention",
        lambda n: attention_arguments(n, 5, 4, size, [(3, 4), (2, 1), (1, 5)], 6),
        variant=f"{size}",
        geometry=("locations", "weights"),
        lowered=("value",),
        wrong=_wrong_attention,
        wrong_values=_wrong_shapes,
    )


DEFORM_ROWS = [
    _convolution_row("modulated", (16, 8), (3, 3), padding=[1, 1]),
    _convolution_row(
        "groups", (6, 4), (3, 2), 2, 3, ("bias", "mask"), stride=[2, 1], padding=[2, 0], dilation=[1, 2]
    ),
    _attention_row(8),
    _attention_row(7),
]
