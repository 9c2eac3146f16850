"""The 3D-vision operators that PyTorch lacks. Importing this package registers ``torch.ops.myop``."""

from myop import _library
from myop._interpolate import trilinear, trilinear_grid, trilinear_interpolation
from myop._library import cmake_prefix_path, library_path
from myop._pointwise import mymul, myrelu

__version__: str = _library.build_info().version

__all__ = [
    "cmake_prefix_path",
    "library_path",
    "mymul",
    "myrelu",
    "trilinear",
    "trilinear_grid",
    "trilinear_interpolation",
]
