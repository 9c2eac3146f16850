"""Layers built on the operators. All of them script, compile and export whole."""

from myop.nn._attention import SphereAttention, WindowAttention, Windows
from myop.nn._depth import DepthAvgPool, DepthConv

__all__ = ["DepthAvgPool", "DepthConv", "SphereAttention", "WindowAttention", "Windows"]
