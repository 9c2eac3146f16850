"""The portable forms of the deformable operators, which gather each corner as a row of one table.

onnxruntime's GridSample would need the levels' shapes at export, and rounds positions in a large image.
"""

from torch import Tensor
from torch.nn import functional

from myop._onnx.common import Pair, count_up, pair, rows_at, running_totals, tap_positions, working_type

_FAR = 2.0**30


def _ends(pixel: Tensor | int, offset: Tensor, size: Tensor | int) -> list[tuple[Tensor, Tensor, Tensor]]:
    """For the pixels before and after a position: the index, whether it is in the image, and the weight."""
    offset = offset.where(~(offset.abs() > _FAR), -_FAR)
    whole = offset.floor()
    before = pixel + whole.where(~offset.isnan(), -_FAR).long()
    ends = (before, whole + 1 - offset), (before + 1, offset - whole)
    return [(index, (index >= 0) & (index < size), weight) for index, weight in ends]


def _bilinear(
    table: Tensor,
    first: Tensor,
    strides: tuple[Tensor | int, Tensor | int],
    rows: list[tuple[Tensor, Tensor, Tensor]],
    columns: list[tuple[Tensor, Tensor, Tensor]],
    scale: Tensor | None,
) -> Tensor:
    """Pixel (y, x) is row ``first + y * strides[0] + x * strides[1]`` of the table."""
    table = functional.pad(table.to(working_type(table)), (0, 0, 1, 0))
    terms = []
    for y, has_row, tall in rows:
        for x, has_column, wide in columns:
            index = (first + 1 + y * strides[0] + x * strides[1]).where(has_row & has_column, 0)
            weight = tall * wide if scale is None else tall * wide * scale.to(tall.dtype)
            terms.append(rows_at(table, index) * weight.to(table.dtype)[..., None])
    return sum(terms[1:], terms[0])


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
    mask: Tensor | None,
) -> Tensor:
    _, channels, height, width = input.shape
    kernel, padding = weight.shape[2:], pair(padding)
    groups = offset.shape[1] // (2 * kernel[0] * kernel[1])
    # The samples are [B, H', W', kH, kW, G].
    offset = offset.to(working_type(input, offset)).unflatten(1, (groups, *kernel, 2))
    dy, dx = offset.permute(4, 0, 5, 6, 2, 3, 1).unbind()
    if mask is not None:
        mask = mask.unflatten(1, (groups, *kernel)).permute(0, 4, 5, 2, 3, 1)
    y, x = tap_positions(input, kernel, pair(stride), padding, pair(dilation))
    first = count_up(input)[:, None, None, None, None, None] * (height * width * groups) + count_up(offset, 1)
    samples = _bilinear(
        input.permute(0, 2, 3, 1).unflatten(3, (groups, channels // groups)).flatten(0, 3),
        first,
        (width * groups, groups),
        _ends(y[:, None, :, None, None] - padding[0], dy, height),
        _ends(x[:, None, :, None] - padding[1], dx, width),
        mask,
    )
    columns = samples.flatten(5).flatten(3, 4).permute(0, 4, 3, 1, 2).flatten(1, 2).to(input.dtype)
    return functional.conv2d(
        columns, weight.flatten(1)[..., None, None], bias, groups=channels // weight.shape[1]
    )


def deform_attention(value: Tensor, shapes: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    _, pixels, heads, _ = value.shape
    height, width = shapes.long()[:, None].unbind(-1)
    starts = running_totals((height * width)[:, 0])[:-1, None]
    images = count_up(value)[:, None, None, None, None]
    x, y = locations.to(working_type(value, locations)).unbind(-1)
    samples = _bilinear(
        value.flatten(0, 2),
        (images * pixels + starts) * heads + count_up(value, 2)[:, None, None],
        (width * heads, heads),
        _ends(0, y * height - 0.5, height),
        _ends(0, x * width - 0.5, width),
        weights,
    )
    return samples.sum((3, 4)).flatten(2).to(value.dtype)
