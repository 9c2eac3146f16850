"""How the examples score a result."""

import math

from torch import Tensor


def psnr(mean_square: Tensor) -> float:
    """In decibels, for values in [0, 1]."""
    return -10 * math.log10(max(mean_square.item(), 1e-12))
