"""Layers built on the operators. All of them script, compile and export whole."""

from myop.nn._attention import SphereAttention, WindowAttention, Windows
from myop.nn._deform import DeformAttention, DeformConv2d
from myop.nn._depth import DepthAvgPool, DepthConv
from myop.nn._fuse import fuse_for_inference
from myop.nn._mlp import FusedMLP
from myop.nn._render import HashGrid, OccupancyGrid
from myop.nn._sparse import (
    SparseAvgPool,
    SparseConv,
    SparseConvTranspose,
    SparseInverseConv,
    SparseMaxPool,
    SparseModule,
    SparseSequential,
    SubmanifoldConv,
)
from myop.nn._sparse_tensor import SparseTensor

__all__ = [
    "DeformAttention",
    "DeformConv2d",
    "DepthAvgPool",
    "DepthConv",
    "FusedMLP",
    "HashGrid",
    "OccupancyGrid",
    "SparseAvgPool",
    "SparseConv",
    "SparseConvTranspose",
    "SparseInverseConv",
    "SparseMaxPool",
    "SparseModule",
    "SparseSequential",
    "SparseTensor",
    "SphereAttention",
    "SubmanifoldConv",
    "WindowAttention",
    "Windows",
    "fuse_for_inference",
]
