import torch
from torch import Tensor


def pack_info(ray_indices: Tensor, n_rays: int | None = None) -> Tensor:
    """Each ray's first sample and count, as ``[n_rays, 2]``."""
    if ray_indices.dim() != 1:
        raise ValueError(f"ray_indices must be flat, got {list(ray_indices.shape)}")
    if n_rays is None:
        n_rays = int(ray_indices.max()) + 1 if len(ray_indices) else 0
    counts = ray_indices.new_zeros(n_rays).scatter_add_(0, ray_indices.long(), torch.ones_like(ray_indices))
    return torch.stack([counts.cumsum(0, dtype=counts.dtype) - counts, counts], 1)
