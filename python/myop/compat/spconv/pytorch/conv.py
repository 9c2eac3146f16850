import math
from typing import Any

import torch
from torch import Tensor

from myop._sparse import sparse_conv
from myop.compat.spconv import constants
from myop.compat.spconv.core import ConvAlgo
from myop.compat.spconv.pytorch._layer import KeyedLayer
from myop.compat.spconv.pytorch.core import IndiceData, SparseConvTensor
from myop.nn._sparse_base import Convolution, Sizes


class SparseConvolution(KeyedLayer, Convolution):
    """Any of the convolutions. ``algo``, ``fp32_accum`` and ``large_kernel_fast_algo`` have no effect."""

    def __init__(
        self,
        ndim: int,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes = 3,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        subm: bool = False,
        output_padding: Sizes = 0,
        transposed: bool = False,
        inverse: bool = False,
        indice_key: str | None = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        *,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(name)
        self._set_window(ndim, kernel_size, stride, padding, dilation, output_padding, transposed)
        self._set_key(ndim, subm, indice_key, algo, record_voxel_count and not (subm or inverse))
        self._set_weights(in_channels, out_channels, groups, bias, device, dtype)
        self.inverse = inverse
        keeps_sites = subm or (math.prod(self.stride) == 1 and not any(self.padding))
        self.conv1x1 = math.prod(self.kernel_size) == 1 and keeps_sites and groups == 1

    def _weight_by_output(self) -> Tensor:
        # spconv reads such a weight's memory as [in, out], and checkpoints depend on it.
        return self.weight.view(self.in_channels, self.out_channels).T if self.conv1x1 else self.weight

    def _inverse_mapped(self, input: SparseConvTensor) -> tuple[IndiceData, SparseConvTensor]:
        data = input.indice_dict.get(self.indice_key)
        if data is None or data.is_subm:
            raise ValueError(
                f"No strided layer before this inverse one has the indice_key {self.indice_key!r}"
            )
        self._require("kernel_size", data.ksize, self.kernel_size)
        self._require_sites(data.out_indices, data.out_spatial_shape, input)
        out = input.shadow_copy()
        out.indices, out.spatial_shape = data.indices, data.spatial_shape
        return data, out

    def forward(self, input: SparseConvTensor, add_input: SparseConvTensor | None = None) -> SparseConvTensor:
        residual = None if add_input is None else add_input.features
        if self.conv1x1:
            features = torch.nn.functional.linear(input.features, self._weight_by_output(), self.bias)
            features = features if residual is None else features + residual
            return input.replace_feature(features.relu() if self.relu else features)
        data, out = self._inverse_mapped(input) if self.inverse else self._mapped(input)
        out.features = sparse_conv(
            input.features,
            self.weight,
            data._neighbors,
            data._reverse,
            data._plan,
            self.bias,
            residual,
            self.groups,
            self.inverse,
            self.relu,
        )
        return out

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *rest: Any) -> None:  # noqa: ANN401
        layout, key = constants.SAVED_WEIGHT_LAYOUT, f"{prefix}weight"
        if layout not in ("", "KRSC", "RSKC", "RSCK"):
            raise ValueError(f'SPCONV_SAVED_WEIGHT_LAYOUT must be "KRSC", "RSKC" or "RSCK", got "{layout}"')
        if layout.startswith("RS") and key in state_dict:
            saved = state_dict[key]
            moved = saved.movedim(-1 if layout == "RSCK" else -2, 0)
            state_dict[key] = saved.reshape(moved.shape) if self.conv1x1 else moved
        if self.record_voxel_count:
            for name, buffer in self.named_buffers(recurse=False):
                state_dict.setdefault(prefix + name, buffer)
        super()._load_from_state_dict(state_dict, prefix, *rest)


class _Strided(SparseConvolution):
    _NDIM: int
    _TRANSPOSED = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: str | None = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        layer = in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias
        super().__init__(
            self._NDIM,
            *layer,
            transposed=self._TRANSPOSED,
            indice_key=indice_key,
            algo=algo,
            record_voxel_count=record_voxel_count,
            name=name,
        )


class _Submanifold(SparseConvolution):
    """The stride and the padding have no effect."""

    _NDIM: int

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: str | None = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        layer = in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias
        super().__init__(self._NDIM, *layer, subm=True, indice_key=indice_key, algo=algo, name=name)


class _Inverse(SparseConvolution):
    _NDIM: int

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        indice_key: str,
        bias: bool = True,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(
            self._NDIM,
            in_channels,
            out_channels,
            kernel_size,
            bias=bias,
            inverse=True,
            indice_key=indice_key,
            algo=algo,
            name=name,
        )


class SparseConv1d(_Strided):
    _NDIM = 1


class SparseConv2d(_Strided):
    _NDIM = 2


class SparseConv3d(_Strided):
    _NDIM = 3


class SparseConv4d(_Strided):
    _NDIM = 4


class SparseConvTranspose1d(_Strided):
    _NDIM, _TRANSPOSED = 1, True


class SparseConvTranspose2d(_Strided):
    _NDIM, _TRANSPOSED = 2, True


class SparseConvTranspose3d(_Strided):
    _NDIM, _TRANSPOSED = 3, True


class SparseConvTranspose4d(_Strided):
    _NDIM, _TRANSPOSED = 4, True


class SubMConv1d(_Submanifold):
    _NDIM = 1


class SubMConv2d(_Submanifold):
    _NDIM = 2


class SubMConv3d(_Submanifold):
    _NDIM = 3


class SubMConv4d(_Submanifold):
    _NDIM = 4


class SparseInverseConv1d(_Inverse):
    _NDIM = 1


class SparseInverseConv2d(_Inverse):
    _NDIM = 2


class SparseInverseConv3d(_Inverse):
    _NDIM = 3


class SparseInverseConv4d(_Inverse):
    _NDIM = 4
