"""Pointwise operators."""

import torch
from torch import Tensor


def myrelu(self: Tensor) -> Tensor:
    """Equals ``torch.relu``, on integer and floating tensors."""
    return torch.ops.myop.myrelu(self)


def mymul(self: Tensor, other: Tensor) -> Tensor:
    """Equals ``torch.mul``, with broadcasting and type promotion."""
    return torch.ops.myop.mymul(self, other)
