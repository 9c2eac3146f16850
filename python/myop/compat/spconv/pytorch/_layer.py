"""How a layer finds its kernel map by its ``indice_key``."""

import torch

from myop._sparse import submanifold_map
from myop.compat.spconv.pytorch.core import IndiceData, SparseConvTensor
from myop.compat.spconv.pytorch.modules import SparseModule
from myop.nn._sparse_base import Window

_COUNT = "max_num_voxels_during_training"


class KeyedLayer(SparseModule, Window):
    def _set_key(
        self, ndim: int, subm: bool, indice_key: str | None, algo: object, record_voxel_count: bool
    ) -> None:
        self.ndim, self.subm, self.indice_key, self.algo = ndim, subm, indice_key, algo
        self.record_voxel_count = record_voxel_count
        if record_voxel_count:
            self.register_buffer(_COUNT, torch.zeros(1, dtype=torch.int32))

    def get_max_num_voxels(self) -> torch.Tensor | None:
        return getattr(self, _COUNT, None)

    def _require(self, what: str, stored: object, own: object) -> None:
        if stored != own:
            raise ValueError(
                f"indice_key {self.indice_key!r} has a map whose {what} is {stored}, but here that is {own}"
            )

    def _new_map(self, input: SparseConvTensor) -> IndiceData:
        indices, shape = input.indices, list(input.spatial_shape)
        window = self.kernel_size, self.stride, self.padding, self.dilation
        if self.subm:
            neighbors, plan = submanifold_map(
                indices, shape, input.batch_size, self.kernel_size, self.dilation, self._is_learning()
            )
            return IndiceData(indices, indices, shape, shape, *window, neighbors, None, plan)
        # spconv's transposed sizes leave out the dilation.
        sizes = zip(self.output_padding, self.kernel_size, self.dilation, strict=True)
        output_padding = [extra - (size - 1) * (gap - 1) * self.transposed for extra, size, gap in sizes]
        out_shape, (out_indices, *tensors) = self._strided_map(
            indices, shape, input.batch_size, output_padding
        )
        if self.record_voxel_count:
            self.get_buffer(_COUNT).clamp_(min=len(out_indices))
        return IndiceData(indices, out_indices, shape, out_shape, *window, *tensors)

    def _mapped(self, input: SparseConvTensor) -> tuple[IndiceData, SparseConvTensor]:
        """The map, and the result but for its features."""
        out = input.shadow_copy()
        data = input.indice_dict.get(self.indice_key)
        if data is None:
            data = self._new_map(input)
            out.indices, out.spatial_shape = data.out_indices, data.out_spatial_shape
            if self.indice_key is not None:
                out.indice_dict = {**input.indice_dict, self.indice_key: data}
            return data, out
        if not (self.subm and data.is_subm):
            raise ValueError(
                f"indice_key {self.indice_key!r} is taken. Only submanifold layers can share one."
            )
        self._require("kernel_size", data.ksize, self.kernel_size)
        self._require("dilation", data.dilation, self.dilation)
        self._require_sites(data.indices, data.spatial_shape, input)
        return data, out

    def _require_sites(self, indices: torch.Tensor, shape: list[int], input: SparseConvTensor) -> None:
        self._require("spatial_shape", shape, list(input.spatial_shape))
        if indices is not input.indices:
            self._require("number of sites", indices.shape[0], input.indices.shape[0])
