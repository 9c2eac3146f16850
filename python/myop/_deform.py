"""Deformable convolution (Dai et al. 2017; Zhu et al. 2019) and deformable attention (Zhu et al. 2021)."""

from torch import Tensor

from myop._depth import BroadcastingList2
from myop._library import operator

__all__ = ["deform_attention", "deform_conv2d"]

_deform_conv2d = operator("deform_conv2d")
_deform_attention = operator("deform_attention")


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: BroadcastingList2[int] = 1,
    padding: BroadcastingList2[int] = 0,
    dilation: BroadcastingList2[int] = 1,
    mask: Tensor | None = None,
) -> Tensor:
    """``conv2d`` in which each tap is moved by an offset, and read bilinearly with zeros outside the image.

    The arguments and values are those of ``torchvision.ops.deform_conv2d``. The shapes give the groups, and
    the offset groups G.

    Args:
        input: ``[B, C, H, W]``.
        offset: ``[B, 2 G kH kW, H', W']``, of any floating type: (y, x) in pixels, for each group and tap.
        weight: ``[O, C / groups, kH, kW]``.
        bias: ``[O]``.
        mask: ``[B, G kH kW, H', W']``, of any floating type: a factor for each tap.

    Returns:
        ``[B, O, H', W']``, channels-last if ``input`` or ``weight`` is.
    """
    return _deform_conv2d(input, offset, weight, bias, stride, padding, dilation, mask)


def deform_attention(value: Tensor, shapes: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    """For each query and head, a weighted sum of bilinear samples from L levels, with zeros outside them.

    Args:
        value: ``[B, S, H, D]``: the levels' pixels, row by row and one level after another.
        shapes: ``[L, 2]``, on the same device: each level's height and width.
        locations: ``[B, Q, H, L, P, 2]``, of any floating type: (x, y), where a level spans 0 to 1.
        weights: ``[B, Q, H, L, P]``, of any floating type.

    Returns:
        ``[B, Q, H * D]``.
    """
    return _deform_attention(value, shapes, locations, weights)
