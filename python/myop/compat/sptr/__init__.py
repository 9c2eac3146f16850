"""The interface of SpTr (Lai et al., dvlab-research/SparseTransformer): ``from myop.compat import sptr``."""

from myop.compat.sptr._layer import SparseTrTensor, VarLengthMultiheadSA
from myop.compat.sptr._steps import (
    attention_step1,
    attention_step2,
    attention_step2_with_rel_pos_value,
    dot_prod_with_idx,
    dot_prod_with_idx_all,
    precompute_all,
    scatter_softmax_csr,
)
from myop.compat.sptr._windows import get_indices_params, sparse_self_attention, to_3d_numpy

__all__ = [
    "SparseTrTensor",
    "VarLengthMultiheadSA",
    "attention_step1",
    "attention_step2",
    "attention_step2_with_rel_pos_value",
    "dot_prod_with_idx",
    "dot_prod_with_idx_all",
    "get_indices_params",
    "precompute_all",
    "scatter_softmax_csr",
    "sparse_self_attention",
    "to_3d_numpy",
]
