from collections.abc import Callable

import torch
from torch import Tensor

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "softplus": lambda x: torch.nn.functional.softplus(x, threshold=40),
    "tanh": torch.tanh,
    "exp": torch.exp,
}


def fused_mlp(
    input: Tensor, weights: list[Tensor], activation: str = "relu", output_activation: str = "none"
) -> Tensor:
    for weight in weights[:-1]:
        input = ACTIVATIONS[activation](input @ weight.T)
    return ACTIVATIONS[output_activation](input @ weights[-1].T)
