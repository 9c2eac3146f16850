import torch
from torch import Tensor

from myop._sparse import sparse_pool
from myop._voxels import segment_reduce
from myop.compat.spconv.core import ConvAlgo
from myop.compat.spconv.pytorch._layer import KeyedLayer
from myop.compat.spconv.pytorch.core import SparseConvTensor
from myop.compat.spconv.pytorch.modules import SparseModule
from myop.nn._sparse_base import Sizes


class _Pool(KeyedLayer):
    _NDIM: int

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        indice_key: str | None = None,
        algo: ConvAlgo | None = None,
        record_voxel_count: bool = False,
        name: str | None = None,
        *,
        subm: bool = False,
    ) -> None:
        super().__init__(name)
        self._set_window(
            self._NDIM, kernel_size, kernel_size if stride is None else stride, padding, dilation
        )
        self._set_key(self._NDIM, subm, indice_key, algo, record_voxel_count and not subm)


class _MaxPool(_Pool):
    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        data, out = self._mapped(input)
        # spconv's maximum starts from 0.
        out.features = sparse_pool(input.features, data._neighbors, "max").clamp(min=0)
        return out


class _AvgPool(_Pool):
    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        data, out = self._mapped(input)
        out.features = sparse_pool(input.features, data._neighbors, "mean")
        return out


class _GlobalPool(SparseModule):
    _REDUCE: str

    def forward(self, input: SparseConvTensor) -> Tensor:
        batch, order = input.indices[:, 0].sort(stable=True)
        # The first segment is the padding.
        offsets = torch.searchsorted(batch, torch.arange(-1, input.batch_size + 1, device=batch.device))
        return segment_reduce(input.features, offsets, self._REDUCE, order)[1:]


class SparseGlobalMaxPool(_GlobalPool):
    _REDUCE = "max"


class SparseGlobalAvgPool(_GlobalPool):
    _REDUCE = "mean"


class SparseMaxPool1d(_MaxPool):
    _NDIM = 1


class SparseMaxPool2d(_MaxPool):
    _NDIM = 2


class SparseMaxPool3d(_MaxPool):
    _NDIM = 3


class SparseMaxPool4d(_MaxPool):
    _NDIM = 4


class SparseAvgPool1d(_AvgPool):
    _NDIM = 1


class SparseAvgPool2d(_AvgPool):
    _NDIM = 2


class SparseAvgPool3d(_AvgPool):
    _NDIM = 3


class SparseAvgPool4d(_AvgPool):
    _NDIM = 4
