import torch
from torch import Tensor


def myrelu(self: Tensor) -> Tensor:
    return torch.relu(self)


def mymul(self: Tensor, other: Tensor) -> Tensor:
    return torch.mul(self, other)
