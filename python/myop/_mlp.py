"""A small multilayer perceptron as one operator."""

from torch import Tensor

from myop._library import operator

_fused_mlp = operator("fused_mlp")


def fused_mlp(
    input: Tensor, weights: list[Tensor], activation: str = "relu", output_activation: str = "none"
) -> Tensor:
    """A chain of linear layers without biases, whose activations stay on the chip (Müller et al. 2021).

    Args:
        input: ``[..., in]``.
        weights: ``[out, in]`` for each layer, as in ``nn.Linear``. With a width above 128, or more than 16
            layers, they run one by one.
        activation: After each layer but the last: ``"none"``, ``"relu"``, ``"sigmoid"``, ``"softplus"``,
            ``"tanh"`` or ``"exp"``.
        output_activation: After the last, likewise.

    Returns:
        ``[..., out]``, of the type of ``input``.
    """
    return _fused_mlp(input, weights, activation, output_activation)
