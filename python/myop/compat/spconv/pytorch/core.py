import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from myop.nn._sparse_tensor import to_dense

__all__ = ["IndiceData", "SparseConvTensor"]


@dataclass(eq=False)
class IndiceData:
    """A kernel map, as ``indice_dict`` holds it."""

    indices: Tensor
    out_indices: Tensor
    spatial_shape: list[int]
    out_spatial_shape: list[int]
    ksize: list[int]
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    _neighbors: Tensor
    _reverse: Tensor | None
    _plan: Tensor

    @property
    def is_subm(self) -> bool:
        return self._reverse is None

    @functools.cached_property
    def indice_pairs(self) -> Tensor:
        """``[2, taps, N]``: for each tap the input rows and their output rows, and then -1."""
        table = (self._neighbors if self._reverse is None else self._reverse).T
        rows = (table < 0).argsort(dim=1, stable=True)
        others = table.gather(1, rows)
        pairs = torch.stack([others, rows.int()] if self.is_subm else [rows.int(), others])
        return pairs.masked_fill(others < 0, -1)

    @property
    def indice_pair_num(self) -> Tensor:
        return (self.indice_pairs[0] >= 0).sum(1, dtype=torch.int32)


class SparseConvTensor:
    """Features ``[N, C]`` at indices ``[N, 1 + D]``. The arguments after ``indice_dict`` have no effect."""

    def __init__(
        self,
        features: Tensor,
        indices: Tensor,
        spatial_shape: Iterable[int],
        batch_size: int,
        grid: Tensor | None = None,
        voxel_num: Tensor | None = None,
        indice_dict: dict[Any, IndiceData] | None = None,
        benchmark: bool = False,
        permanent_thrust_allocator: bool = False,
        enable_timer: bool = False,
        force_algo: object = None,
    ) -> None:
        self.features = features
        self.indices = indices
        self.spatial_shape = [int(size) for size in spatial_shape]
        self.batch_size = int(batch_size)
        self.grid, self.voxel_num, self.benchmark = grid, voxel_num, benchmark
        self.indice_dict = {} if indice_dict is None else indice_dict

    def __repr__(self) -> str:
        return f"SparseConvTensor[shape={self.features.shape}]"

    def replace_feature(self, feature: Tensor) -> "SparseConvTensor":
        other = object.__new__(SparseConvTensor)
        other.__dict__.update(self.__dict__)
        other.features = feature
        return other

    def shadow_copy(self) -> "SparseConvTensor":
        return self.replace_feature(self.features)

    def select_by_index(self, valid_indices: Tensor) -> "SparseConvTensor":
        return SparseConvTensor(
            self.features[valid_indices], self.indices[valid_indices], self.spatial_shape, self.batch_size
        )

    def find_indice_pair(self, key: object) -> IndiceData | None:
        return self.indice_dict.get(key)

    @property
    def spatial_size(self) -> int:
        return math.prod(self.spatial_shape)

    @classmethod
    def from_dense(cls, x: Tensor) -> "SparseConvTensor":
        """From ``[B, *shape, C]``, at the sites where any channel is not 0."""
        active = (x != 0).any(-1)
        return cls(x[active], active.nonzero().int(), x.shape[1:-1], len(x))

    def dense(self, channels_first: bool = True) -> Tensor:
        return to_dense(
            self.features, self.indices, list(self.spatial_shape), self.batch_size, channels_first
        )

    def minus(self) -> "SparseConvTensor":
        return self.replace_feature(-self.features)

    def __add__(self, other: "SparseConvTensor | Tensor") -> "SparseConvTensor":
        return self.replace_feature(self.features + (other if isinstance(other, Tensor) else other.features))

    __radd__ = __add__
