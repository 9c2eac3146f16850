import torch
from torch import Tensor


def sobel(image: Tensor) -> Tensor:
    if image.numel() == 0:
        return image.clone()
    padded = torch.nn.functional.pad(image.reshape(-1, 1, *image.shape[-2:]), (1, 1, 1, 1), mode="replicate")
    across = padded[..., 2:] - padded[..., :-2]
    down = padded[..., 2:, :] - padded[..., :-2, :]
    gx = across[..., :-2, :] + 2 * across[..., 1:-1, :] + across[..., 2:, :]
    gy = down[..., :-2] + 2 * down[..., 1:-1] + down[..., 2:]
    squared = gx.square() + gy.square()
    flat = squared == 0
    return torch.where(flat, 0, torch.where(flat, 1, squared).sqrt()).reshape(image.shape)
