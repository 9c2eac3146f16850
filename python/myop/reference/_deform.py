import itertools

import torch
from torch import Tensor

from myop.reference._depth import _Pair, _pair


def _bilinear(images: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """images ``[N, H, W, C]`` at positions ``[N, ...]`` in pixels, as ``[N, ..., C]``."""
    count, height, width, channels = images.shape
    # One more pixel, of zeros, stands for all that is outside.
    pixels = torch.cat([images.flatten(1, 2), images.new_zeros(count, 1, channels)], 1)
    which = torch.arange(count, device=images.device).view(-1, *[1] * (y.dim() - 1))
    y, x = y.clamp(-2, height + 1), x.clamp(-2, width + 1)
    top, left = y.detach().floor(), x.detach().floor()
    terms = []
    for row, tall in ((top, top + 1 - y), (top + 1, y - top)):
        for column, wide in ((left, left + 1 - x), (left + 1, x - left)):
            inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
            index = torch.where(inside, row.nan_to_num().long() * width + column.nan_to_num().long(), -1)
            terms.append((tall * wide).to(images.dtype)[..., None] * pixels[which, index])
    return sum(terms[1:], terms[0])


def _at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _Pair = 1,
    padding: _Pair = 0,
    dilation: _Pair = 1,
    mask: Tensor | None = None,
) -> Tensor:
    values = _at_least_float32(input)
    batch, channels = input.shape[:2]
    taps = list(itertools.product(*map(range, weight.shape[2:])))
    offset = _at_least_float32(offset).unflatten(1, (-1, len(taps), 2))
    offset_groups = offset.shape[1]

    positions = []
    for axis, (step, pad, gap) in enumerate(zip(_pair(stride), _pair(padding), _pair(dilation), strict=True)):
        starts = step * torch.arange(offset.shape[4 + axis], device=input.device) - pad
        regular = torch.stack([starts + gap * tap[axis] for tap in taps]).unsqueeze(2 - axis)
        positions.append((regular + offset[:, :, :, axis]).flatten(0, 1))
    images = values.unflatten(1, (offset_groups, -1)).flatten(0, 1).movedim(1, -1)
    samples = _bilinear(images, *positions).unflatten(0, (batch, offset_groups))
    if mask is not None:
        samples = samples * mask.to(values.dtype).unflatten(1, (offset_groups, -1))[..., None]

    groups = channels // weight.shape[1]
    columns = samples.movedim(-1, 2).flatten(1, 2).unflatten(1, (groups, -1))
    filters = weight.to(values.dtype).flatten(2).unflatten(0, (groups, -1))
    out = torch.einsum("bgcthw,goct->bgohw", columns, filters).flatten(1, 2)
    return (out if bias is None else out + bias[:, None, None]).to(input.dtype)


def deform_attention(value: Tensor, shapes: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    batch, _, heads, size = value.shape
    values = _at_least_float32(value).transpose(1, 2).flatten(0, 1)
    locations, weights = (_at_least_float32(t).transpose(1, 2).flatten(0, 1) for t in (locations, weights))
    out = values.new_zeros(batch * heads, locations.shape[1], size)
    for level, pixels in enumerate(values.split(shapes.prod(1).tolist(), 1)):
        height, width = shapes[level].tolist()
        x, y = locations[:, :, level].unbind(-1)
        samples = _bilinear(pixels.unflatten(1, (height, width)), y * height - 0.5, x * width - 0.5)
        out = out + (samples * weights[:, :, level, :, None].to(values.dtype)).sum(2)
    return out.unflatten(0, (batch, heads)).transpose(1, 2).flatten(2).to(value.dtype)
