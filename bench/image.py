"""Filters on a batch of HD frames."""

from collections.abc import Iterator

import torch
from torch import Tensor

import myop
from bench.rows import Row, forward, forward_backward, scaled, scaled_batch


def _padded(image: Tensor) -> Tensor:
    return torch.nn.functional.pad(image.flatten(0, 1)[:, None], (1, 1, 1, 1), mode="replicate")


def _by_convolution(image: Tensor, filters: Tensor) -> Tensor:
    return torch.hypot(*torch.nn.functional.conv2d(_padded(image), filters).unbind(1)).view_as(image)


def _by_slices(image: Tensor, _: Tensor) -> Tensor:
    padded = _padded(image)
    across, down = padded[..., 2:] - padded[..., :-2], padded[..., 2:, :] - padded[..., :-2, :]
    gx = (across[..., :-2, :] + across[..., 2:, :]).add_(across[..., 1:-1, :], alpha=2)
    gy = (down[..., :-2] + down[..., 2:]).add_(down[..., 1:-1], alpha=2)
    return torch.hypot(gx, gy).view_as(image)


def rows(device: torch.device, scale: float) -> Iterator[Row]:
    batch, rest = scaled_batch(8, scale)
    height, width = (scaled(side, rest**0.5) for side in (1080, 1920))
    image, grad = torch.rand(2, batch, 3, height, width, device=device)
    across = image.new_tensor([[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]])
    inputs = [image, torch.stack([across, across.T])[:, None]]
    baselines = {"pad + conv2d": _by_convolution, "slices": _by_slices}
    work = f"sobel {batch} x 3 x {height} x {width}"
    yield Row(
        work,
        "forward",
        forward(myop.sobel, image),
        {name: forward(function, *inputs) for name, function in baselines.items()},
        2 * image.nbytes,
        tolerance=1e-2,  # cuDNN may use TF32
    )
    yield Row(
        work,
        "forward + backward",
        forward_backward(myop.sobel, [image], grad),
        {name: forward_backward(function, inputs, grad) for name, function in baselines.items()},
        5 * image.nbytes,
        tolerance=1e-2,
    )
