"""The functions that augmentation calls take NumPy's arrays too."""

from typing import TYPE_CHECKING, TypeAlias

import torch
from torch import Tensor

if TYPE_CHECKING:
    import numpy as np

Array: TypeAlias = "Tensor | np.ndarray"


def as_tensor(values: Array) -> Tensor:
    # A flipped array has negative strides, and a mapped file is read-only.
    return values.detach() if isinstance(values, Tensor) else torch.from_numpy(values.astype("float32"))


def like(argument: Array, result: Tensor) -> Array:
    return result if isinstance(argument, Tensor) else result.numpy()
