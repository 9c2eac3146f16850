from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

_Pair = int | Sequence[int]


def _pair(value: _Pair) -> tuple[int, int]:
    return (value[0], value[-1]) if isinstance(value, Sequence) else (value, value)


def _padded(image: Tensor, padding: _Pair, value: float) -> Tensor:
    rows, columns = _pair(padding)
    return functional.pad(image, (columns, columns, rows, rows), value=value)


def _taps(padded: Tensor, kernel: _Pair, stride: _Pair, dilation: _Pair) -> Iterator[Tensor]:
    """For each tap, row by row, what lies under it in every window."""
    (height, width), (down, across), (tall, wide) = _pair(kernel), _pair(stride), _pair(dilation)
    rows = padded.shape[2] - tall * (height - 1)
    columns = padded.shape[3] - wide * (width - 1)
    for y in range(0, height * tall, tall):
        for x in range(0, width * wide, wide):
            yield padded[:, :, y : y + rows : down, x : x + columns : across]


def _similarity(first: Tensor, second: Tensor, alpha: float) -> Tensor:
    known = first.isfinite() & second.isfinite()
    return torch.exp(-alpha * (first.where(known, 0) - second.where(known, 0)).abs())


def _for_arithmetic(input: Tensor, depth: Tensor) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(input.dtype, torch.float32)
    return input.to(dtype), depth.to(torch.promote_types(depth.dtype, dtype))


def depthconv(
    input: Tensor,
    depth: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _Pair = 1,
    padding: _Pair = 0,
    dilation: _Pair = 1,
    groups: int = 1,
    alpha: float = 1.0,
) -> Tensor:
    values, depth = _for_arithmetic(input, depth)
    kernel = weight.shape[2:]
    # The padding is one large hole.
    depth = _padded(depth, padding, torch.nan)
    depths = list(_taps(depth, kernel, stride, dilation))
    y, x = (step * (size - 1) // 2 for step, size in zip(_pair(dilation), kernel, strict=True))
    down, across = _pair(stride)
    centres = depth[:, :, y::down, x::across][:, :, : depths[0].shape[2], : depths[0].shape[3]]
    scaled = [
        under * _similarity(centres, depth_under, alpha).to(values.dtype)
        for under, depth_under in zip(
            _taps(_padded(values, padding, 0), kernel, stride, dilation), depths, strict=True
        )
    ]
    columns = torch.stack(scaled, 2).unflatten(1, (groups, -1))
    filters = weight.to(values.dtype).flatten(2).unflatten(0, (groups, -1))
    out = torch.einsum("bgcthw,goct->bgohw", columns, filters).flatten(1, 2)
    return (out if bias is None else out + bias[:, None, None]).to(input.dtype)


def depth_avg_pool(
    input: Tensor,
    depth: Tensor,
    kernel_size: _Pair,
    stride: _Pair = 1,
    padding: _Pair = 0,
    alpha: float = 1.0,
) -> Tensor:
    values, depth = _for_arithmetic(input, depth)
    centres = depth
    for dim, kernel, step, pad in zip((2, 3), _pair(kernel_size), _pair(stride), _pair(padding), strict=True):
        size = depth.shape[dim]
        starts = torch.arange(-pad, size + pad - kernel + 1, step, device=depth.device)
        centres = centres.index_select(dim, (starts.clamp(min=0) + (starts + kernel).clamp(max=size)) // 2)
    depths = _taps(_padded(depth, padding, torch.nan), kernel_size, stride, 1)
    weights = torch.stack([_similarity(centres, under, alpha) for under in depths]).to(values.dtype)
    windows = torch.stack(list(_taps(_padded(values, padding, 0), kernel_size, stride, 1)))
    return ((weights * windows).sum(0) / weights.sum(0)).to(input.dtype)
