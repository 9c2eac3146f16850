"""Rows for myrelu and mymul."""

from collections.abc import Iterator

import torch

import myop
from bench.rows import Row, forward, scaled


def rows(device: torch.device, scale: float) -> Iterator[Row]:
    a, b = torch.randn(2, scaled(1 << 16, scale), 1024, device=device)
    yield Row(
        "myrelu 2^26 float32",
        "forward",
        forward(myop.myrelu, a),
        {"torch.relu": forward(torch.relu, a)},
        2 * a.nbytes,
    )
    for name, other in [("2^26", b), ("2^16 x 1024 by 1024", b[0])]:
        yield Row(
            f"mymul {name} float32",
            "forward",
            forward(myop.mymul, a, other),
            {"torch.mul": forward(torch.mul, a, other)},
            2 * a.nbytes + other.nbytes,
        )
