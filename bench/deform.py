"""Rows for deform_conv2d and deform_attention. Backward means every gradient."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

import myop
from bench.rows import Function, Row, both_steps, scaled, scaled_batch, tf32_matmuls

Offsets = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Layer:
    """3 x 3 and modulated, with as many outputs as inputs."""

    batch: int
    channels: int
    height: int
    width: int
    offset_groups: int = 1


LAYERS = {
    "CenterNet": Layer(8, 64, 128, 128),
    "ResNet, 256": Layer(2, 256, 50, 84),
    "ResNet, 128": Layer(2, 128, 100, 168),
    "EDVR": Layer(4, 64, 180, 320, 8),
}
SETTINGS = {
    "float32, NCHW": (torch.float32, torch.contiguous_format),
    "float16, NHWC": (torch.float16, torch.channels_last),
}
# From N(0, 1) noise to offsets in pixels. The smooth ones stand for a trained network's.
OFFSETS: dict[str, Offsets] = {
    "": lambda noise: 2 * noise,
    ", smooth offsets": lambda noise: functional.interpolate(
        noise[..., ::8, ::8], noise.shape[2:], mode="bilinear"
    ),
    ", zero offsets": torch.zeros_like,
}
# Deformable DETR's, for an image of 800 x 1333.
LEVELS = [(100, 167), (50, 84), (25, 42), (13, 21)]
HEADS, HEAD_SIZE, POINTS, DECODER_QUERIES = 8, 32, 4, 900


def _convolution_rows(
    name: str, setting: str, kind: str, device: torch.device, scale: float
) -> Iterator[Row]:
    from torchvision import ops  # which only this family needs

    layer = LAYERS[name]
    batch, rest = scaled_batch(layer.batch, scale)
    size = scaled(layer.height, rest**0.5), scaled(layer.width, rest**0.5)
    input, noise, logits = (
        torch.randn(batch, channels, *size, device=device)
        for channels in (layer.channels, 18 * layer.offset_groups, 9 * layer.offset_groups)
    )
    weight = torch.randn(layer.channels, layer.channels, 3, 3, device=device) / math.sqrt(9 * layer.channels)
    dtype, memory_format = SETTINGS[setting]
    inputs = [
        t.to(dtype, memory_format=memory_format)
        for t in (input, weight, OFFSETS[kind](noise), logits.sigmoid())
    ]

    def calling(function: Function) -> Function:
        return lambda input, weight, offset, mask: function(input, offset, weight, padding=1, mask=mask)

    theirs = calling(ops.deform_conv2d)
    yield from both_steps(
        f"deform_conv2d {name}, {setting}{kind}",
        calling(myop.deform_conv2d),
        {"torchvision": theirs},
        inputs,
        limit=lambda input, weight, *_: functional.conv2d(input, weight, padding=1),
        # In float16 it rounds its positions.
        expected=lambda *inputs: theirs(*(tensor.float() for tensor in inputs)).to(dtype),
    )


def grid_sample_attention(
    value: Tensor, shapes: list[tuple[int, int]], locations: Tensor, weights: Tensor
) -> Tensor:
    """The fastest form in PyTorch: one ``grid_sample`` for each level, with the heads in the batch."""
    levels = value.permute(0, 2, 3, 1).flatten(0, 1).split([rows * columns for rows, columns in shapes], 2)
    grids, factors = (t.movedim(2, 1).flatten(0, 1).unbind(2) for t in (2 * locations - 1, weights))
    terms = [
        functional.grid_sample(level.unflatten(2, shape), grid.to(value.dtype), align_corners=False)
        * factor[:, None]
        for level, shape, grid, factor in zip(levels, shapes, grids, factors, strict=True)
    ]
    return sum(terms[1:], terms[0]).sum(3).unflatten(0, (len(value), -1)).flatten(1, 2).mT


def _pixel_centres(shapes: list[tuple[int, int]], device: torch.device) -> Tensor:
    axes = [[(torch.arange(size, device=device) + 0.5) / size for size in shape] for shape in shapes]
    return torch.cat([torch.cartesian_prod(y, x).flip(1) for y, x in axes])


def _attention_rows(encoder: bool, dtype: torch.dtype, device: torch.device, scale: float) -> Iterator[Row]:
    """An encoder's queries are the pixels, and look N(0, 2^2) pixels away. A decoder's look anywhere."""
    batch, rest = scaled_batch(2, scale)
    sizes = [(scaled(rows, rest**0.5), scaled(columns, rest**0.5)) for rows, columns in LEVELS]
    shapes, centres = torch.tensor(sizes, device=device), _pixel_centres(sizes, device)
    queries = len(centres) if encoder else scaled(DECODER_QUERIES, rest)
    locations = torch.rand(batch, queries, HEADS, len(sizes), POINTS, 2, device=device)
    if encoder:
        locations = centres[:, None, None, None] + 2 * torch.randn_like(locations) / shapes.flip(1)[:, None]
    value = torch.randn(batch, len(centres), HEADS, HEAD_SIZE, device=device, dtype=dtype)
    weights = torch.randn_like(locations[..., 0]).flatten(3).softmax(3).view(locations.shape[:-1]).to(dtype)
    yield from both_steps(
        f"deform_attention {'encoder' if encoder else 'decoder'}, {str(dtype).removeprefix('torch.')}",
        lambda value, locations, weights: myop.deform_attention(value, shapes, locations, weights),
        {"grid_sample": lambda value, *samples: grid_sample_attention(value, sizes, *samples)},
        [value, locations, weights],
        expected=lambda value, *samples: grid_sample_attention(value.float(), sizes, *samples).to(dtype),
    )


def rows(device: torch.device, scale: float) -> Iterator[Row]:
    on_cuda = device.type == "cuda"
    with tf32_matmuls():
        for setting in list(SETTINGS)[: 2 if on_cuda else 1]:
            for name in LAYERS:
                for kind in list(OFFSETS)[: 3 if on_cuda and name == "CenterNet" else 1]:
                    yield from _convolution_rows(name, setting, kind, device, scale)
    yield from _attention_rows(True, torch.float32, device, scale)
    if on_cuda:
        yield from _attention_rows(True, torch.float16, device, scale)
    yield from _attention_rows(False, torch.float32, device, scale)
