"""Filters on images."""

from torch import Tensor

from myop._library import operator

_sobel = operator("sobel")


def sobel(image: Tensor) -> Tensor:
    """``sqrt(gx^2 + gy^2)`` of the unnormalised 3 x 3 Sobel filters on ``image`` ``[..., H, W]``.

    Borders are replicated, so the result has the image's shape. Where it is 0, so is its gradient.
    """
    return _sobel(image)
