"""Images so large that depthconv works through them in parts, and the bound on its memory."""

import contextlib

import pytest
import torch

import myop
from bench.timing import peak_bytes
from helpers import NEEDS_CUDA, tf32
from myop import reference

MIB = 2**20
WORKSPACE = {"cuda": 264 * MIB, "cpu": 32 * MIB}  # with room for the weights and the allocator's rounding
MODES = {
    "bfloat16": (torch.bfloat16, contextlib.nullcontext),
    "tf32": (torch.float32, tf32),
    "float32": (torch.float32, contextlib.nullcontext),
}
FORMATS = {"nchw": torch.contiguous_format, "nhwc": torch.channels_last}


def assert_same_in_parts(function, shape, weight_shapes, device, dtype, memory_format, allowed):
    """Against the reference in float32, and with no more than the workspace beside the results."""
    inputs = [torch.randn(shape, device=device).to(dtype, memory_format=memory_format)]
    inputs.append(torch.randn(shape[0], 1, *shape[2:], device=device))
    inputs += [(torch.randn(size, device=device) / 16).to(dtype) for size in weight_shapes]

    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    grad = torch.randn_like(function(myop, *inputs))
    found = []

    def step():
        out = function(myop, *leaves)
        found.extend([out.detach(), *torch.autograd.grad(out, leaves, grad)])

    peak = peak_bytes(step, device)
    assert peak <= sum(tensor.nbytes for tensor in found) + WORKSPACE[device.type]

    leaves = [tensor.float().requires_grad_() for tensor in inputs]
    out = function(reference, *leaves)
    for ours, theirs in zip(
        found, [out.detach(), *torch.autograd.grad(out, leaves, grad.float())], strict=True
    ):
        assert (ours - theirs).norm() <= allowed * theirs.norm()


def convolve(module, *inputs):
    return module.depthconv(*inputs, None, (2, 1), (3, 1), (3, 1))


def pool(module, *inputs):
    return module.depth_avg_pool(*inputs, 3, (1, 2), 1)


@NEEDS_CUDA
@pytest.mark.parametrize("memory_format", FORMATS.values(), ids=FORMATS)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "shape",
    [(21, 64, 300, 301), (1, 64, 1400, 1301), (1, 64, 3, 1_200_001)],
    ids=["images", "rows", "columns"],
)
def test_convolution_in_parts_on_a_gpu(shape, mode, memory_format):
    dtype, precision = MODES[mode]
    allowed = {"bfloat16": 8e-3, "tf32": 1e-3, "float32": 1e-4}[mode]
    with precision():
        assert_same_in_parts(
            convolve, shape, [(128, 64, 3, 3)], torch.device("cuda"), dtype, memory_format, allowed
        )


@NEEDS_CUDA
@pytest.mark.parametrize(
    ("shape", "outputs"), [((3, 64, 400, 401), 576), ((1, 3, 2000, 2001), 64)], ids=["wide", "stem"]
)
def test_other_layers_in_parts_on_a_gpu(shape, outputs):
    cuda = torch.device("cuda")
    assert_same_in_parts(
        convolve, shape, [(outputs, shape[1], 3, 3)], cuda, torch.bfloat16, torch.channels_last, 8e-3
    )


@pytest.mark.parametrize("shape", [(1, 16, 301, 300), (1, 16, 3, 30_001)], ids=["rows", "columns"])
def test_convolution_in_parts_on_the_cpu(shape):
    cpu = torch.device("cpu")
    assert_same_in_parts(convolve, shape, [(8, 16, 3, 3)], cpu, torch.float32, torch.contiguous_format, 1e-4)


def test_pooling_in_parts(device):
    side = 9000 if device.type == "cuda" else 2100
    assert_same_in_parts(pool, (1, 1, side, side), [], device, torch.float32, torch.contiguous_format, 1e-5)
