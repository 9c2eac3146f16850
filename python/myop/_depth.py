"""Depth-aware convolution and pooling (Wang and Neumann 2018).

Two pixels have the similarity ``exp(-alpha * |depth_p - depth_q|)``, or 1 if either depth is NaN or infinite.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias, TypeVar

from torch import Tensor

from myop._library import operator

__all__ = ["BroadcastingList2", "depth_avg_pool", "depthconv"]

# TorchScript knows "one number or two" only by this name.
if TYPE_CHECKING:
    _Item = TypeVar("_Item")
    BroadcastingList2: TypeAlias = _Item | Sequence[_Item]
else:
    from torch.jit.annotations import BroadcastingList2

_depthconv = operator("depthconv")
_depth_avg_pool = operator("depth_avg_pool")


def depthconv(
    input: Tensor,
    depth: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: BroadcastingList2[int] = 1,
    padding: BroadcastingList2[int] = 0,
    dilation: BroadcastingList2[int] = 1,
    groups: int = 1,
    alpha: float = 1.0,
) -> Tensor:
    """``conv2d`` in which the input under each tap is scaled by its similarity to the window's centre.

    Args:
        input: ``[B, C, H, W]``.
        depth: ``[B, 1, H, W]``, of any floating type. Mark holes with NaN: 0 is an ordinary depth.
        weight: ``[O, C / groups, kH, kW]``.
        bias: ``[O]``.
        alpha: How fast the similarity falls with depth. The paper uses 8.3 for metres.

    Returns:
        ``[B, O, H', W']``, channels-last if ``input`` or ``weight`` is.
    """
    return _depthconv(input, depth, weight, bias, stride, padding, dilation, groups, alpha)


def depth_avg_pool(
    input: Tensor,
    depth: Tensor,
    kernel_size: BroadcastingList2[int],
    stride: BroadcastingList2[int] = 1,
    padding: BroadcastingList2[int] = 0,
    alpha: float = 1.0,
) -> Tensor:
    """The mean of each window, weighted by the similarity to its centre. Padding counts as zeros of weight 1.

    Args:
        input: ``[B, C, H, W]``.
        depth: ``[B, 1, H, W]``, of any floating type. Mark holes with NaN: 0 is an ordinary depth.
        stride: Unlike that of ``avg_pool2d``, it does not default to ``kernel_size``.
        padding: At most half of ``kernel_size``.
        alpha: How fast the similarity falls with depth. The paper uses 8.3 for metres.

    Returns:
        ``[B, C, H', W']``, channels-last if ``input`` is.
    """
    return _depth_avg_pool(input, depth, kernel_size, stride, padding, alpha)
