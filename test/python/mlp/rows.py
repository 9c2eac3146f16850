"""The part of the table of operators for the fused MLP."""

import itertools

import torch

from row import Row


def layers(widths):
    pairs = itertools.pairwise(widths)
    return [
        torch.randn(outputs, inputs, dtype=torch.float64) / max(inputs, 1) ** 0.5 for inputs, outputs in pairs
    ]


def _wrong(input, **weights):
    first, second = weights["weights[0]"], weights["weights[1]"]
    width = input.shape[1]
    return [
        ({"input": input[0, 0]}, "input must be [..., in], got []"),
        (
            {"input": input[:, 1:]},
            f"weights[0] must be [out, in] with in = {width - 1}, got [{len(first)}, {width}]",
        ),
        (
            {"weights[1]": second[0]},
            f"weights[1] must be [out, in] with in = {len(first)}, got [{len(first)}]",
        ),
        ({"weights[1]": second.double()}, "weights[1] must be float32 like input, got float64"),
        ({"weights": []}, "weights must hold at least one layer"),
        ({"activation": "gelu"}, 'activation must be "none", "relu", "sigmoid", "softplus", "tanh" or "exp"'),
        ({"output_activation": "ReLU"}, "output_activation must be"),
    ]


def _row(widths, **options):
    names = [f"weights[{layer}]" for layer in range(len(widths) - 1)]
    return Row(
        "fused_mlp",
        lambda n: (
            {"input": torch.randn(n, widths[0]).double()} | dict(zip(names, layers(widths), strict=True))
        ),
        options=options,
        variant=options.get("activation", "relu"),
        lowered=("input", *names),
        finite=("input", *names),
        roundings=2 * len(names),
        wrong=_wrong,
    )


# Behind a second ReLU, rounding would turn units on or off, and their gradients with them.
MLP_ROWS = [_row((12, 24, 3)), _row((7, 80, 20, 16), activation="tanh", output_activation="sigmoid")]
