"""The 3D-vision operators that PyTorch lacks. Importing this package registers ``torch.ops.myop``."""

from myop import _library, nn
from myop._attention import (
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
from myop._depth import depth_avg_pool, depthconv
from myop._interpolate import trilinear, trilinear_grid, trilinear_interpolation
from myop._library import cmake_prefix_path, library_path
from myop._pointwise import mymul, myrelu

__version__: str = _library.build_info().version

__all__ = [
    "attention_step1",
    "attention_step2",
    "attention_step2_with_rel_pos_value",
    "cmake_prefix_path",
    "depth_avg_pool",
    "depthconv",
    "dot_prod_with_idx",
    "dot_prod_with_idx_all",
    "library_path",
    "mymul",
    "myrelu",
    "nn",
    "precompute_all",
    "segment_softmax",
    "trilinear",
    "trilinear_grid",
    "trilinear_interpolation",
    "window_attention",
    "window_bins",
    "window_partition",
]
