"""Layers built on the operators. All of them script, compile and export whole."""

from myop.nn._attention import SphereAttention, WindowAttention, Windows
from myop.nn._depth import DepthAvgPool, DepthConv
from myop.nn._render import HashGrid, OccupancyGrid

__all__ = [
    "DepthAvgPool",
    "DepthConv",
    "HashGrid",
    "OccupancyGrid",
    "SphereAttention",
    "WindowAttention",
    "Windows",
]
