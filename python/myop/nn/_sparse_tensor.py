from typing import NamedTuple

import torch
from torch import Tensor


class Level(NamedTuple):
    """The sites that a strided layer left, and its map, for an inverse layer to go back."""

    indices: Tensor
    shape: list[int]
    maps: dict[str, tuple[Tensor, Tensor]]
    has_padding: bool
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
    positions = torch.arange(rows.size(0), device=rows.device)
    lowest = rows.new_empty([cells + 1]).scatter_reduce_(0, rows, positions, "amin", include_self=False)
    rows = rows.masked_fill(lowest[rows] != positions, cells)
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
        indices: ``[N, 1 + D]``, the batch and then the coordinates, in any order.
        shape: The grid's D sizes.
        batch_size: The number of grids.
        has_padding: Whether some rows may be padding, which has batch -1.
    """

    def __init__(
        self, features: Tensor, indices: Tensor, shape: list[int], batch_size: int, has_padding: bool = False
    ) -> None:
        self.features = features
        self._indices = indices
        self.shape = list(shape)
        self.batch_size = batch_size
        self._maps = torch.jit.annotate(dict[str, tuple[Tensor, Tensor]], {})
        self._levels = torch.jit.annotate(list[Level], [])
        self.has_padding = has_padding

    @property
    def indices(self) -> Tensor:
        """The maps follow from these, so other sites need a new tensor."""
        return self._indices

    def with_features(self, features: Tensor) -> "SparseTensor":
        """Other features at the same sites."""
        other = SparseTensor(features, self.indices, self.shape, self.batch_size, self.has_padding)
        other._maps = self._maps
        other._levels = self._levels
        return other

    def padded(self, capacity: int) -> "SparseTensor":
        """A new input with padding rows up to ``capacity``, for a network whose sizes are fixed."""
        spare = capacity - self.indices.size(0)
        if spare < 0:
            raise ValueError(f"{self.indices.size(0)} sites do not fit the capacity of {capacity}")
        features = torch.nn.functional.pad(self.features, [0, 0, 0, spare])
        indices = torch.nn.functional.pad(self.indices, [0, 0, 0, spare], value=-1.0)
        return SparseTensor(features, indices, self.shape, self.batch_size, True)

    def dense(self, channels_first: bool = True) -> Tensor:
        """``[B, C, *shape]`` or ``[B, *shape, C]``, with zeros. A repeated site has its lowest row."""
        return to_dense(self.features, self.indices, self.shape, self.batch_size, channels_first)
