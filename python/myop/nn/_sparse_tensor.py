from typing import NamedTuple

import torch
from torch import Tensor


class Level(NamedTuple):
    """The sites that a strided layer left, and its map, for an inverse layer to go back."""

    indices: Tensor
    shape: list[int]
    maps: dict[str, tuple[Tensor, Tensor]]
    kernel_size: list[int]
    neighbors: Tensor
    reverse: Tensor
    plan: Tensor


def to_dense(
    features: Tensor, indices: Tensor, shape: list[int], batch_size: int, channels_first: bool
) -> Tensor:
    sizes = [batch_size] + shape  # noqa: RUF005, since TorchScript cannot unpack
    cells = batch_size
    rows = indices[:, 0].long()
    outside = (rows < 0) | (rows >= batch_size)
    for axis, size in enumerate(shape):
        at = indices[:, axis + 1]
        cells, rows, outside = cells * size, rows * size + at, outside | (at < 0) | (at >= size)
    # Padding goes to a spare row, and a site off the grid beyond it, where torch refuses it.
    rows = rows.masked_fill(outside, cells + 1).masked_fill(indices[:, 0] == -1, cells)
    dense = (
        features.new_zeros([cells + 1, features.size(1)])
        .index_put_([rows], features)[:cells]
        .unflatten(0, sizes)
    )
    return dense.movedim(-1, 1).contiguous() if channels_first else dense


class SparseTensor:
    """Features at some sites of a batch of grids, and the kernel maps that layers have made for those sites.

    Args:
        features: ``[N, C]``.
        indices: ``[N, 1 + D]``, the batch and then the coordinates, in any order. A batch of -1 marks padding.
        shape: The grid's D sizes.
        batch_size: The number of grids.
    """

    def __init__(self, features: Tensor, indices: Tensor, shape: list[int], batch_size: int) -> None:
        self.features = features
        self.indices = indices
        self.shape = list(shape)
        self.batch_size = batch_size
        self._maps = torch.jit.annotate(dict[str, tuple[Tensor, Tensor]], {})
        self._levels = torch.jit.annotate(list[Level], [])
        self._padded = False

    def with_features(self, features: Tensor) -> "SparseTensor":
        """Other features at the same sites."""
        other = SparseTensor(features, self.indices, self.shape, self.batch_size)
        other._maps = self._maps
        other._levels = self._levels
        other._padded = self._padded
        return other

    def padded(self, capacity: int) -> "SparseTensor":
        """With padding rows up to ``capacity``, for a network whose sizes are fixed."""
        spare = capacity - self.indices.size(0)
        if spare < 0:
            raise ValueError(f"{self.indices.size(0)} sites do not fit the capacity of {capacity}")
        features = torch.nn.functional.pad(self.features, [0, 0, 0, spare])
        indices = torch.nn.functional.pad(self.indices, [0, 0, 0, spare], value=-1.0)
        other = SparseTensor(features, indices, self.shape, self.batch_size)
        other._padded = True
        return other

    def dense(self, channels_first: bool = True) -> Tensor:
        """``[B, C, *shape]`` or ``[B, *shape, C]``, with zeros between the sites. A repeated site gets any of its rows."""
        return to_dense(self.features, self.indices, self.shape, self.batch_size, channels_first)
