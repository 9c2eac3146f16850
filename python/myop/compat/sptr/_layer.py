"""SpTr's layer, and the container that it takes and returns."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

import myop
from myop.compat.sptr._encoding import PositionEncoding
from myop.compat.sptr._windows import Size, sides_of, to_3d_numpy
from myop.nn._attention import new_table

_PE_TYPES = ("none", "sine", "fourier", "contextual")


@dataclass(eq=False)
class SparseTrTensor:
    """Features ``[N, C]`` with their indices ``[N, 4]``: the batch, then x, y and z."""

    query_feats: Tensor
    query_indices: Tensor
    spatial_shape: Sequence[int] | None
    batch_size: int | None
    key_feats: Tensor | None = None
    value_feats: Tensor | None = None
    key_indices: Tensor | None = None
    indice_dict: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    @property
    def spatial_size(self) -> int | None:
        return None if self.spatial_shape is None else math.prod(self.spatial_shape)

    def find_indice_params(self, key: Hashable) -> Any:  # noqa: ANN401 - whatever a layer has stored
        return None if key is None else self.indice_dict.get(key)


@dataclass(frozen=True)
class _Partition:
    settings: tuple[list[float], bool]
    order: Tensor
    offsets: Tensor


class VarLengthMultiheadSA(nn.Module):
    """Window attention with SpTr's arguments and ``state_dict``.

    ``pe_type="contextual"`` needs ``quant_size``. SpTr makes its tables and never uses them, so a checkpoint
    that was trained there needs ``use_tables=False``. ``"sine"`` and ``"fourier"`` take
    ``normalize_pos_enc``, and the latter ``gauss_scale``. As in SpTr, ``dropout`` acts on the result alone,
    and ``algo`` and any other keyword on nothing.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        indice_key: Hashable,
        window_size: Size,
        shift_win: bool = False,
        pe_type: str = "none",
        dropout: float = 0.0,
        qk_scale: float | None = None,
        qkv_bias: bool = True,
        algo: str = "native",
        *,
        use_tables: bool = True,
        quant_size: Size | None = None,
        rel_query: bool = True,
        rel_key: bool = True,
        rel_value: bool = True,
        normalize_pos_enc: bool = True,
        gauss_scale: float = 1.0,
        **_: object,
    ) -> None:
        super().__init__()
        if pe_type not in _PE_TYPES:
            raise ValueError(f"pe_type must be one of {_PE_TYPES}, got {pe_type!r}")
        if embed_dim % num_heads:
            raise ValueError(f"embed_dim must be a multiple of num_heads, got {embed_dim} and {num_heads}")
        self.embed_dim, self.num_heads, self.indice_key = embed_dim, num_heads, indice_key
        self.window_size, self.shift_win, self.pe_type = to_3d_numpy(window_size), shift_win, pe_type
        self.scale = qk_scale or (embed_dim // num_heads) ** -0.5
        self.use_tables = use_tables and pe_type == "contextual"

        if pe_type == "contextual":
            if quant_size is None:
                raise ValueError('pe_type="contextual" needs quant_size')
            self.quant_size = to_3d_numpy(quant_size)
            self.rel_query, self.rel_key, self.rel_value = rel_query, rel_key, rel_value
            # The margin is SpTr's, and decides the size of a checkpoint's tables.
            self.quant_grid_length, along_y = (
                int((self.window_size[a] + 1e-4) / self.quant_size[a]) for a in (0, 1)
            )
            if self.quant_grid_length != along_y or along_y < 1:
                raise ValueError(
                    "quant_size must give a window equally many bins along x and y, and at least one"
                )
            shape = (2 * self.quant_grid_length - 1, num_heads, embed_dim // num_heads)
            self.relative_pos_query_table = new_table(*shape) if rel_query else None
            self.relative_pos_key_table = new_table(*shape) if rel_key else None
            self.relative_pos_value_table = new_table(*shape) if rel_value else None
        elif pe_type != "none":
            self.pos_enc = PositionEncoding(pe_type, embed_dim, normalize_pos_enc, gauss_scale)

        self.q, self.k, self.v = (nn.Linear(embed_dim, embed_dim, bias=qkv_bias) for _ in range(3))
        self.proj = nn.Linear(embed_dim, embed_dim)
        self.proj_drop = nn.Dropout(dropout)

    def forward(self, sptr_tensor: SparseTrTensor) -> SparseTrTensor:
        indices = sptr_tensor.query_indices
        if indices.dim() != 2 or indices.shape[1] != 4:
            raise ValueError(f"query_indices must be [N, 4], got {list(indices.shape)}")
        batch, xyz = indices[:, 0], indices[:, 1:]
        query = sptr_tensor.query_feats
        key, value = (
            query if feats is None else feats for feats in (sptr_tensor.key_feats, sptr_tensor.value_feats)
        )
        if self.pe_type in ("sine", "fourier"):
            encoding = self.pos_enc(xyz, batch).to(query.dtype)
            query, key = query + encoding, key + encoding
        q, k, v = (x.unflatten(1, (self.num_heads, -1)) for x in (self.q(query), self.k(key), self.v(value)))

        windows = self._partition(sptr_tensor, xyz, batch)
        bins = table_q = table_k = table_v = None
        if self.use_tables:
            bins = myop.window_bins(xyz, windows.settings[0], sides_of(self.quant_size), windows.settings[1])
            table_q, table_k = self.relative_pos_query_table, self.relative_pos_key_table
            table_v = self.relative_pos_value_table
        out = myop.window_attention(
            q, k, v, windows.offsets, windows.order, bins, table_q, table_k, table_v, scale=self.scale
        )
        feats = self.proj_drop(self.proj(out.flatten(1)))
        return SparseTrTensor(feats, indices, sptr_tensor.spatial_shape, sptr_tensor.batch_size)

    def _partition(self, sptr_tensor: SparseTrTensor, xyz: Tensor, batch: Tensor) -> _Partition:
        settings = (sides_of(self.window_size), bool(self.shift_win))
        windows = sptr_tensor.find_indice_params(self.indice_key)
        if not isinstance(windows, _Partition):
            windows = _Partition(settings, *myop.window_partition(xyz, batch, *settings))
            sptr_tensor.indice_dict.setdefault(self.indice_key, windows)
        if windows.settings != settings:
            raise ValueError(
                f"layers with indice_key {self.indice_key!r} must share window_size and shift_win"
            )
        return windows
