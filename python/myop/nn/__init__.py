"""Layers built on the operators. All of them script, compile and export whole."""

from myop.nn._attention import SphereAttention, WindowAttention, Windows

__all__ = ["SphereAttention", "WindowAttention", "Windows"]
