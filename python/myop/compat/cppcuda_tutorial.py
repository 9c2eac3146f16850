"""The interface of kwea123/pytorch-cppcuda-tutorial: ``from myop.compat import cppcuda_tutorial``."""

from torch import Tensor

from myop import trilinear_interpolation
from myop._library import operator

__all__ = ["trilinear_interpolation", "trilinear_interpolation_bw", "trilinear_interpolation_fw"]

_interpolate_splat = operator("_interpolate_splat")


def trilinear_interpolation_fw(feats: Tensor, points: Tensor) -> Tensor:
    """The forward pass: ``[N, 8, F]`` and ``[N, 3]`` give ``[N, F]``."""
    return trilinear_interpolation(feats, points)


def trilinear_interpolation_bw(grad: Tensor, feats: Tensor, points: Tensor) -> Tensor:
    """The gradient to ``feats``, given ``grad`` ``[N, F]``, the gradient to the result."""
    own_corners = [0, 0, 0]
    return _interpolate_splat(grad, points, None, feats.shape, own_corners).to(feats.dtype)
