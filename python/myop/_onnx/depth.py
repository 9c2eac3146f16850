"""The portable forms of the depth-aware operators.

The windows are laid side by side in a larger image, and scaled there. An ordinary convolution or pooling
whose stride is its kernel then does the rest.
"""

import math

from torch import Tensor
from torch.nn import functional

from myop._onnx.common import Pair, pair, tap_positions, working_type


def _spread(image: Tensor, places: list[Tensor], padding: Pair, outside: float) -> Tensor:
    image = functional.pad(image, (padding[1], padding[1], padding[0], padding[0]), value=outside)
    rows, columns = places
    return image.index_select(3, columns.flatten()).index_select(2, rows.flatten())


def _scaled_windows(
    input: Tensor, depth: Tensor, taps: list[Tensor], centres: list[Tensor], padding: Pair, alpha: float
) -> tuple[Tensor, Tensor]:
    """The input under every tap times its similarity, and the similarities."""
    depth = depth.to(working_type(input, depth))
    centres = [centre.expand_as(tap) for centre, tap in zip(centres, taps, strict=True)]
    first, second = (_spread(depth, places, padding, math.nan) for places in (taps, centres))
    known = (first - first) == (second - second)
    similarities = (-alpha * (first - second).abs()).exp().where(known, 1).to(working_type(input))
    return _spread(input.to(similarities.dtype), taps, padding, 0) * similarities, similarities


def depthconv(
    input: Tensor,
    depth: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
    groups: int,
    alpha: float,
) -> Tensor:
    kernel, padding, dilation = weight.shape[2:], pair(padding), pair(dilation)
    taps = tap_positions(input, kernel, pair(stride), padding, dilation)
    centres = [
        tap[:, :1] + gap * (count - 1) // 2 for tap, gap, count in zip(taps, dilation, kernel, strict=True)
    ]
    scaled, _ = _scaled_windows(input, depth, taps, centres, padding, alpha)
    return functional.conv2d(scaled.to(input.dtype), weight, bias, stride=kernel, groups=groups)


def depth_avg_pool(
    input: Tensor, depth: Tensor, kernel_size: Pair, stride: Pair, padding: Pair, alpha: float
) -> Tensor:
    kernel, padding = pair(kernel_size), pair(padding)
    taps = tap_positions(input, kernel, pair(stride), padding, (1, 1))
    centres = [
        (tap[:, :1].clamp(min=pad) + (tap[:, -1:] + 1).clamp(max=pad + size)) // 2
        for tap, pad, size in zip(taps, padding, input.shape[2:], strict=True)
    ]
    sums, weights = (
        functional.avg_pool2d(image, kernel)
        for image in _scaled_windows(input, depth, taps, centres, padding, alpha)
    )
    return (sums / weights).to(input.dtype)
