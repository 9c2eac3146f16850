"""Rows for depthconv and depth_avg_pool. Backward means the gradients to the input and the weights."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

import myop
from bench.rows import Function, Row, both_steps, compiled, scaled, scaled_batch, tf32_matmuls
from myop import reference

# Of the type and the format.
SETTINGS = {
    "bfloat16, NHWC": (torch.bfloat16, torch.channels_last),
    "float32, NCHW": (torch.float32, torch.contiguous_format),
    "bfloat16, NCHW": (torch.bfloat16, torch.contiguous_format),
    "float32, NHWC": (torch.float32, torch.channels_last),
}
BATCH = 8


@dataclass(frozen=True)
class Layer:
    """With a 3 x 3 kernel, and padded by its dilation."""

    inputs: int
    outputs: int
    side: int
    dilation: int = 1
    stride: int = 1
    groups: int = 1

    def __str__(self) -> str:
        options = {"dilation": self.dilation, "stride": self.stride, "groups": self.groups}
        extras = "".join(f", {name} {value}" for name, value in options.items() if value > 1)
        return f"{self.inputs} to {self.outputs} at {self.side}^2{extras}"


# Three layers of the depth-aware VGG-16 on an image of 425 x 425.
VGG = [Layer(64, 128, 212), Layer(256, 512, 53), Layer(512, 1024, 53, dilation=12)]
OTHERS = [Layer(3, 64, 425), replace(VGG[0], stride=2), Layer(512, 512, 53, groups=512)]


def _views(padded: Tensor, layer: Layer) -> list[Tensor]:
    starts = range(0, 3 * layer.dilation, layer.dilation)
    return [
        padded[:, y : y + layer.side : layer.stride, x : x + layer.side : layer.stride]
        for y in starts
        for x in starts
    ]


def _scaled_views(input: Tensor, depth: Tensor, layer: Layer) -> list[Tensor]:
    """For each tap, similarity * input as [B, H, W, C]. This depth has no holes."""
    padding = (0, 0, *[layer.dilation] * 4)
    values, depths = (_views(functional.pad(t.permute(0, 2, 3, 1), padding), layer) for t in (input, depth))
    similarities = [(under - depths[4]).abs().neg().exp() for under in depths]
    return [(v * s).to(input.dtype) for v, s in zip(values, similarities, strict=True)]


def _shifted_views(depth: Tensor, layer: Layer) -> Function:
    """The fastest form in PyTorch: nine scaled views side by side, times the weights."""

    def convolve(input: Tensor, weight: Tensor) -> Tensor:
        views = _scaled_views(input, depth, layer)
        if layer.groups > 1:
            terms = [view * tap for view, tap in zip(views, weight.flatten(1).T, strict=True)]
            return sum(terms[1:], terms[0]).permute(0, 3, 1, 2)
        return (torch.cat(views, 3) @ weight.permute(0, 2, 3, 1).flatten(1).T).permute(0, 3, 1, 2)

    return convolve


def _features(shape: tuple[int, ...], setting: str, device: torch.device) -> Tensor:
    dtype, memory_format = SETTINGS[setting]
    return torch.randn(shape, device=device).to(dtype, memory_format=memory_format)


def _convolution_rows(layer: Layer, setting: str, device: torch.device, scale: float) -> Iterator[Row]:
    batch, rest = scaled_batch(BATCH, scale)
    layer = replace(layer, side=scaled(layer.side, rest**0.5))
    input = _features((batch, layer.inputs, layer.side, layer.side), setting, device)
    weight = _features((layer.outputs, layer.inputs // layer.groups, 3, 3), setting, device) / 32
    depth = torch.rand(batch, 1, layer.side, layer.side, device=device)
    options = (None, layer.stride, layer.dilation, layer.dilation, layer.groups)
    yield from both_steps(
        f"depthconv {layer}, {setting}",
        lambda input, weight: myop.depthconv(input, depth, weight, *options),
        {"compiled": compiled(_shifted_views(depth, layer))},
        [input, weight],
        limit=lambda input, weight: functional.conv2d(input, weight, *options),
    )


def _pooling_rows(setting: str, device: torch.device, scale: float) -> Iterator[Row]:
    batch, rest = scaled_batch(BATCH, scale)
    side = scaled(53, rest**0.5)
    depth = torch.rand(batch, 1, side, side, device=device)

    def plain(input: Tensor) -> Tensor:
        return reference.depth_avg_pool(input, depth, 3, 1, 1)

    yield from both_steps(
        f"depth_avg_pool 512 at {side}^2, {setting}",
        lambda input: myop.depth_avg_pool(input, depth, 3, 1, 1),
        {"compiled": compiled(plain)} if device.type == "cuda" else {"eager": plain},
        [_features((batch, 512, side, side), setting, device)],
        limit=lambda input: functional.avg_pool2d(input, 3, 1, 1),
    )


def rows(device: torch.device, scale: float) -> Iterator[Row]:
    with tf32_matmuls():
        usual, rest = list(SETTINGS)[:2], list(SETTINGS)[2:]
        for setting in usual:
            for layer in VGG:
                yield from _convolution_rows(layer, setting, device, scale)
            yield from _pooling_rows(setting, device, scale)
        for setting in rest:
            yield from _convolution_rows(VGG[0], setting, device, scale)
        for layer in OTHERS:
            yield from _convolution_rows(layer, usual[0], device, scale)
