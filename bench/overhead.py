"""Rows for the cost of an eager call, on CPU inputs too small for the arithmetic to count."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import myop
from bench.rows import Row, Step, forward
from myop import reference


def _thousand_calls(function: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Step:
    def step() -> Tensor:
        for _ in range(999):
            function(a, b)
        return function(a, b)

    return step


def rows(device: torch.device, _scale: float) -> Iterator[Row]:
    if device.type != "cpu":
        return
    points = 2 * torch.rand(4, 3) - 1
    firsts = {
        "mymul": torch.randn(4, 3),
        "trilinear": torch.randn(4, 8, 2),
        "trilinear_grid": torch.randn(4, 4, 4, 2),
    }
    for name, first in firsts.items():
        yield Row(
            f"{name}, 4 points",
            "1000 calls",
            _thousand_calls(getattr(myop, name), first, points),
            {"torch.add": _thousand_calls(torch.add, points, points)},
            min_bytes=0,
            expected=forward(getattr(reference, name), first, points),
            in_turns=True,
        )
