"""Every operator in plain PyTorch, with the same arguments.

These share no code with the kernels. They compute in the type they are given and check nothing: they are
for reading, and for testing against in float64.
"""

from myop.reference._attention import (
    attention_step1,
    attention_step2,
    attention_step2_with_rel_pos_value,
    dot_prod_with_idx,
    dot_prod_with_idx_all,
    precompute_all,
    segment_softmax,
    window_attention,
    window_bins,
    window_partition,
)
from myop.reference._depth import depth_avg_pool, depthconv
from myop.reference._interpolate import trilinear, trilinear_grid, trilinear_interpolation
from myop.reference._pointwise import mymul, myrelu

__all__ = [
    "attention_step1",
    "attention_step2",
    "attention_step2_with_rel_pos_value",
    "depth_avg_pool",
    "depthconv",
    "dot_prod_with_idx",
    "dot_prod_with_idx_all",
    "mymul",
    "myrelu",
    "precompute_all",
    "segment_softmax",
    "trilinear",
    "trilinear_grid",
    "trilinear_interpolation",
    "window_attention",
    "window_bins",
    "window_partition",
]
