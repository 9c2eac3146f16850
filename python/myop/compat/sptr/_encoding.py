"""The absolute position encodings that SpTr takes from 3DETR (Misra et al. 2021)."""

import math

import torch
from torch import Tensor, nn


def _within_own_cloud(xyz: Tensor, batch: Tensor) -> Tensor:
    """Coordinates in [0, 1] across the box of each cloud's finite points, and 0 where that is flat."""
    clouds, cloud = batch.unique(return_inverse=True)
    index, finite = cloud[:, None].expand(-1, 3), xyz.isfinite().all(1, keepdim=True)

    def minimum(values: Tensor) -> Tensor:
        bounds = values.new_full((len(clouds), 3), math.inf)
        return bounds.scatter_reduce(0, index, values.where(finite, math.inf), "amin")[cloud]

    low, high = minimum(xyz), -minimum(-xyz)
    return ((xyz - low) / (high - low)).where(high > low, 0)


class PositionEncoding(nn.Module):
    """Sines and cosines of each axis ("sine"), or of random directions ("fourier"; Tancik et al. 2020)."""

    gauss_B: Tensor

    def __init__(self, kind: str, channels: int, normalize: bool, gauss_scale: float) -> None:
        super().__init__()
        if channels % 2:
            raise ValueError(f'pe_type="{kind}" needs an even embed_dim, got {channels}')
        self.kind = kind
        self.channels = channels
        self.normalize = normalize
        if kind == "fourier":
            self.register_buffer("gauss_B", gauss_scale * torch.randn(3, channels // 2))

    def forward(self, xyz: Tensor, batch: Tensor) -> Tensor:
        xyz = xyz.detach().to(torch.promote_types(xyz.dtype, torch.float32))
        turns = 2 * math.pi * (_within_own_cloud(xyz, batch) if self.normalize else xyz)
        if self.kind == "fourier":
            angles = (turns[:, :, None] * self.gauss_B).sum(1)
            return torch.cat([angles.sin(), angles.cos()], 1)
        # The waves are dealt to the axes in turn, and an axis's grow longer by up to 10,000 times.
        counts = [len(range(axis, self.channels // 2, 3)) for axis in range(3)]
        periods = [10_000 ** (torch.arange(count, device=xyz.device) / count) for count in counts]
        angles = torch.cat([turns[:, axis, None] / periods[axis] for axis in range(3)], 1)
        return torch.stack([angles.sin(), angles.cos()], 2).flatten(1)
