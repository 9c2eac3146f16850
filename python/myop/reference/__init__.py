"""Every operator in plain PyTorch, with the same arguments.

These share no code with the kernels. They compute in the type they are given and check nothing: they are
for reading, and for testing against in float64.
"""

from myop.reference._interpolate import trilinear, trilinear_grid, trilinear_interpolation
from myop.reference._pointwise import mymul, myrelu

__all__ = ["mymul", "myrelu", "trilinear", "trilinear_grid", "trilinear_interpolation"]
