"""The portable form of sobel."""

from torch import Tensor

from myop._onnx.common import count_up, widened


def _neighbours(image: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    places = count_up(image, dim)
    before, after = (places - 1).clamp(min=0), (places + 1).clamp(max=image.shape[dim] - 1)
    return image.index_select(dim, before), image.index_select(dim, after)


def sobel(image: Tensor) -> Tensor:
    (values,) = widened(image)
    left, right = _neighbours(values, -1)
    slopes, sums = right - left, left + 2 * values + right
    above, below = _neighbours(slopes, -2)
    gx = above + 2 * slopes + below
    above, below = _neighbours(sums, -2)
    gy = below - above
    return (gx * gx + gy * gy).sqrt().to(image.dtype)
