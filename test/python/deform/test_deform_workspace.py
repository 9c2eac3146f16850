"""Batches and images so large that deform_conv2d works through them in parts, and the bound on its memory."""

import pytest
import torch
from torchvision import ops

import myop
from bench.timing import peak_bytes
from deform.test_deform_conv2d import MODES, for_formats
from helpers import NEEDS_CUDA

MIB = 2**20
WORKSPACE = {"cuda": 352 * MIB, "cpu": 224 * MIB}


def assert_same_in_parts(shape, stride, device, mode, memory_format, outputs=16, groups=1):
    dtype, setting, allowed = MODES[mode]
    batch, channels, height, width = shape
    windows = (height - 1) // stride + 1, (width - 1) // stride + 1
    shapes = [shape, (batch, 36, *windows), (outputs, channels // groups, 3, 3), (batch, 18, *windows)]
    inputs = [torch.randn(size, device=device).to(dtype, memory_format=memory_format) for size in shapes]
    inputs[1] = (inputs[1] * 32).round() / 8 + 1 / 16  # which torchvision adds to a pixel without rounding
    inputs[1][:, :, ::7, ::5] *= 32
    grad = torch.randn(batch, outputs, *windows, device=device).to(dtype, memory_format=memory_format)

    def step(function, dtype):
        input, offset, weight, mask = leaves = [
            tensor.detach().to(dtype).requires_grad_() for tensor in inputs
        ]
        out = function(input, offset, weight, None, stride, 1, 1, mask)
        return [out.detach(), *torch.autograd.grad(out, leaves, grad.to(dtype))]

    found = []
    with setting():
        step(myop.deform_conv2d, dtype)  # so that cuBLAS has its own workspace
        peak = peak_bytes(lambda: found.extend(step(myop.deform_conv2d, dtype)), device)
    float32_sums = 4 * inputs[0][0].numel() if dtype.itemsize == 2 else 0
    assert peak <= sum(tensor.nbytes for tensor in found) + WORKSPACE[device.type] + float32_sums
    for ours, theirs in zip(found, step(ops.deform_conv2d, torch.float32), strict=True):
        assert (ours - theirs).norm() <= max(allowed, 1e-4) * theirs.norm()


@NEEDS_CUDA
@for_formats
@pytest.mark.parametrize("mode", ["float32", "tf32", "float16"])
@pytest.mark.parametrize(
    "shape",
    [(150, 64, 61, 67), (2, 64, 500, 601), (1, 64, 1100, 1301), (1, 32, 2, 200_001)],
    ids=["many images", "large images", "an image too large to transpose", "long rows"],
)
def test_on_cuda(shape, mode, memory_format):
    assert_same_in_parts(shape, 1, torch.device("cuda"), mode, memory_format)


@NEEDS_CUDA
@pytest.mark.parametrize("groups", [1, 32])
def test_wide_columns_beside_the_largest_image_that_is_transposed(groups):
    assert_same_in_parts(
        (1, 256, 300, 320), 1, torch.device("cuda"), "tf32", torch.contiguous_format, 256, groups
    )


@for_formats
@pytest.mark.parametrize(
    ("shape", "stride"),
    [((5, 32, 70, 71), 1), ((1, 32, 130, 140), 1), ((1, 8, 1800, 1801), 31)],
    ids=["many images", "a large image", "an image too large to transpose"],
)
def test_on_the_cpu(shape, stride, memory_format):
    assert_same_in_parts(shape, stride, torch.device("cpu"), "float32", memory_format)
