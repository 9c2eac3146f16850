"""tiny-cuda-nn's multilayer perceptrons, as functions of their input and their part of ``params``."""

import itertools
from collections.abc import Sequence

from torch import Tensor

import myop
from myop.compat.tinycudann._config import Config, choice

_ACTIVATIONS = {
    "None": "none",
    "ReLU": "relu",
    "Sigmoid": "sigmoid",
    "Softplus": "softplus",
    "Tanh": "tanh",
    "Exponential": "exp",
}
_ALIGNMENT = 16
_SHARPNESS = 10  # its softplus is softplus(10 x) / 10


class Perceptron:
    def __init__(self, inputs: int, outputs: int, config: Config) -> None:
        choice(config, "otype", "MLP", dict.fromkeys(("FullyFusedMLP", "CutlassMLP", "MLP", "MegakernelMLP")))
        self.activation = choice(config, "activation", "ReLU", _ACTIVATIONS)
        self.output_activation = choice(config, "output_activation", "None", _ACTIVATIONS)
        self.padding = -inputs % _ALIGNMENT
        self.outputs = outputs
        hidden = [int(config.get("n_neurons", 128))] * int(config.get("n_hidden_layers", 5))
        widths = [inputs + self.padding, *hidden, outputs + -outputs % _ALIGNMENT]
        if min(widths) < 1:
            raise ValueError(f"a network's widths must be positive, got {widths}")
        self.shapes = [(rows, columns) for columns, rows in itertools.pairwise(widths)]

    def evaluate(self, padded: Tensor, matrices: Sequence[Tensor]) -> Tensor:
        activations = [*[self.activation] * (len(matrices) - 1), self.output_activation]
        gains = [1, *(_SHARPNESS if name == "softplus" else 1 for name in activations)]
        weights = [
            matrix if before == after else matrix * (after / before)
            for matrix, (before, after) in zip(matrices, itertools.pairwise(gains), strict=True)
        ]
        if self.outputs < len(weights[-1]):
            weights[-1] = weights[-1][: self.outputs]
        out = myop.fused_mlp(padded, weights, self.activation, self.output_activation)
        return out if gains[-1] == 1 else out / gains[-1]
