"""Pointwise operators."""

from torch import Tensor

from myop._library import operator

_myrelu = operator("myrelu")
_mymul = operator("mymul")


def myrelu(self: Tensor) -> Tensor:
    """Equals ``torch.relu``, on integer and floating tensors."""
    return _myrelu(self)


def mymul(self: Tensor, other: Tensor) -> Tensor:
    """Equals ``torch.mul``, with broadcasting and type promotion."""
    return _mymul(self, other)
