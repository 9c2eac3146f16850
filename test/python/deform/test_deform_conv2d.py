"""deform_conv2d against torchvision and the reference, on each of its paths."""

import contextlib
import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision import ops

import myop
from deform.rows import convolution_arguments
from helpers import (
    FLOATS,
    NEEDS_CUDA,
    assert_close,
    assert_equal,
    derivatives,
    deterministic,
    dtype_name,
    has_tensor_cores,
    in_float64,
    launched_kernels,
    noise_like,
    tf32,
)
from myop import reference

pytestmark = pytest.mark.kernel

# The type, the setting, and the relative error allowed.
MODES = {
    "float32": (torch.float32, contextlib.nullcontext, 1e-5),
    "tf32": (torch.float32, tf32, 1e-3),
    "float16": (torch.float16, contextlib.nullcontext, 1e-3),
    "bfloat16": (torch.bfloat16, contextlib.nullcontext, 8e-3),
}
FORMATS = {"nchw": torch.contiguous_format, "nhwc": torch.channels_last}
for_modes = pytest.mark.parametrize("mode", MODES)
for_formats = pytest.mark.parametrize("memory_format", FORMATS.values(), ids=FORMATS)


def by_name(function, names, **options):
    return lambda *inputs: function(**dict(zip(names, inputs, strict=True)), **options)


def placed(arguments, device, dtype, memory_format=torch.contiguous_format):
    return [
        t.to(device, dtype, memory_format=memory_format if t.dim() == 4 else None) for t in arguments.values()
    ]


def assert_matches(arguments, options, device, mode, memory_format=torch.contiguous_format):
    dtype, setting, allowed = MODES[mode]
    inputs = placed(arguments, device, dtype, memory_format)
    with setting():
        found = derivatives(by_name(myop.deform_conv2d, arguments, **options), inputs, 1)
    expected = derivatives(
        by_name(reference.deform_conv2d, arguments, **options), [t.double() for t in inputs], 1
    )
    for name, ours, theirs in zip(["result", *arguments], found, expected, strict=True):
        assert (ours - theirs).norm() <= allowed * theirs.norm(), name
    return found


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@given(
    batch=st.integers(1, 3),
    widths=st.tuples(st.sampled_from([1, 2, 3, 4, 8, 20]), st.integers(1, 5)),
    groups=pairs(1, 3),
    kernel=pairs(1, 4),
    extra=pairs(0, 11),
    options=st.fixed_dictionaries({"stride": pairs(1, 3), "padding": pairs(0, 3), "dilation": pairs(1, 3)}),
    without=st.sets(st.sampled_from(["bias", "mask"])),
    whole_pixels=st.booleans(),
    memory_format=st.sampled_from(list(FORMATS.values())),
)
def test_equals_torchvision(
    device, batch, widths, groups, kernel, extra, options, without, whole_pixels, memory_format
):
    torch.manual_seed(0)
    spans = zip(kernel, options["dilation"], options["padding"], extra, strict=True)
    size = [max(gap * (taps - 1) + 1 - 2 * pad, 1) + more for taps, gap, pad, more in spans]
    channels = math.lcm(*groups) * widths[0], groups[0] * widths[1]
    arguments = convolution_arguments(batch, channels, size, kernel, *groups, **options)
    arguments = {name: tensor for name, tensor in arguments.items() if name not in without}
    if whole_pixels:
        arguments["offset"].round_()
    found = derivatives(
        by_name(myop.deform_conv2d, arguments, **options),
        placed(arguments, device, torch.float64, memory_format),
        1,
    )
    expected = derivatives(by_name(ops.deform_conv2d, arguments, **options), list(arguments.values()), 1)
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs)


# (in, out), the image, the kernel, groups and offset groups.
LAYERS = {
    "plain": ((64, 64), (21, 27), (3, 3), 1, 1),
    "wide": ((288, 200), (13, 9), (3, 3), 1, 1),
    "narrow offset groups": ((64, 40), (17, 19), (3, 3), 1, 8),
    "groups across offset groups": ((96, 134), (11, 16), (3, 2), 2, 3),
    "groups within offset groups": ((128, 128), (12, 7), (2, 3), 4, 2),
    "several taps to a step": ((48, 35), (15, 10), (1, 5), 1, 2),
    "many taps": ((32, 72), (12, 13), (4, 5), 1, 1),
    "two offset groups to a step": ((128, 100), (9, 9), (3, 3), 1, 4),
    "depthwise": ((24, 24), (14, 14), (5, 5), 24, 1),
    "rgb": ((3, 16), (19, 20), (3, 3), 1, 1),
    "one tap": ((32, 39), (30, 33), (1, 1), 1, 1),
    "more taps than a tile holds": ((16, 8), (35, 36), (33, 34), 1, 1),
}


@for_modes
@for_formats
@pytest.mark.parametrize("layer", LAYERS)
def test_layers(device, mode, memory_format, layer):
    options = {"padding": (1, 2), "stride": (1, 1 + len(layer) % 2)}
    arguments = convolution_arguments(3, *LAYERS[layer], **options)
    out, *grads = assert_matches(arguments, options, device, mode, memory_format)
    assert all(t.is_contiguous(memory_format=memory_format) for t in (out, *grads) if t.dim() == 4)


@NEEDS_CUDA
@for_modes
@for_formats
@pytest.mark.parametrize("layer", list(LAYERS)[:-1])
def test_enough_windows_for_the_implicit_gemm(mode, memory_format, layer):
    channels, _, *rest = LAYERS[layer]
    options = {"padding": (1, 2), "dilation": (1, 1 + len(layer) % 2)}
    assert_matches(
        convolution_arguments(3, channels, (93, 99), *rest, **options), options, "cuda", mode, memory_format
    )


@NEEDS_CUDA
@for_modes
@pytest.mark.parametrize("side", [20, 120])
def test_which_forward_kernel_runs(mode, side):
    dtype, setting, _ = MODES[mode]
    input, offset, weight, *_ = placed(
        convolution_arguments(2, (32, 32), (side, side), (3, 3)), "cuda", dtype
    )
    with setting():
        launched = launched_kernels(lambda: myop.deform_conv2d(input, offset, weight))
    assert ("deform_gemm_kernel" in launched) == (has_tensor_cores() and mode != "float32" and side == 120)
    assert ("deform_gemm_kernel" in launched) != ("im2col_kernel" in launched)


@for_modes
@pytest.mark.parametrize("spread", [0, 0.1, 8])
def test_samples_that_share_cells_or_none(device, mode, spread):
    arguments = convolution_arguments(2, (32, 16), (40, 37), (3, 3), padding=1)
    arguments["offset"] *= spread
    assert_matches(arguments, {"padding": 1}, device, mode)


@for_formats
@pytest.mark.parametrize("layer", ["plain", "groups across offset groups", "rgb"])
def test_deterministic_mode(device, memory_format, layer):
    arguments = convolution_arguments(3, *LAYERS[layer])
    with deterministic():
        assert_equal(*(assert_matches(arguments, {}, device, "tf32", memory_format) for _ in range(2)))


def test_any_choice_of_gradients(device):
    arguments = convolution_arguments(2, *LAYERS["narrow offset groups"])
    inputs = placed(arguments, device, torch.float64)
    function = by_name(myop.deform_conv2d, arguments)
    together = derivatives(function, inputs, 1)[1:]
    for wanted in itertools.combinations(range(len(inputs)), 2):
        leaves = [t.detach().requires_grad_(i in wanted) for i, t in enumerate(inputs)]
        out = function(*leaves)
        grads = torch.autograd.grad(out, [leaves[i] for i in wanted], noise_like([out], seed=0))
        for i, grad in zip(wanted, grads, strict=True):
            assert_close(grad, together[i])


def test_zero_offsets_give_conv2d(device):
    options = {"stride": (2, 1), "padding": (2, 1), "dilation": (1, 2)}
    input, offset, weight, bias, _ = placed(
        convolution_arguments(2, (6, 4), (9, 8), (3, 2), 2, **options), device, torch.float32
    )
    expected = torch.conv2d(*in_float64([input, weight, bias]), groups=2, **options)
    assert_close(myop.deform_conv2d(input, offset * 0, weight, bias, **options), expected)


@pytest.mark.parametrize("dtype", FLOATS, ids=dtype_name)
@pytest.mark.parametrize("channels", [1, 16])
@pytest.mark.parametrize(
    ("dy", "value", "slope"),
    [
        (-0.5, 0.5, 1),
        (-1, 0, 1),
        (1.5, 1.5, -3),
        (2, 0, 0),
        (1e30, 0, 0),
        (math.inf, 0, 0),
        (-math.inf, 0, 0),
    ],
)
def test_the_edges_of_the_image(device, dtype, channels, dy, value, slope):
    image = torch.tensor([[1, 2], [3, 4]], device=device, dtype=dtype).expand(1, channels, 2, 2)
    offset = torch.zeros(1, 2, 2, 2, device=device)
    offset[0, 0, 0, 0] = dy
    out = myop.deform_conv2d(
        image, offset.requires_grad_(), image.new_full((1, channels, 1, 1), 1 / channels)
    )
    assert out.flatten().tolist() == [value, 2, 3, 4]
    assert torch.autograd.grad(out[0, 0, 0, 0], offset)[0][0, 0, 0, 0] == slope


@for_modes
@pytest.mark.parametrize("side", [9, 90])
def test_a_nan_offset_spoils_only_its_own_outputs(device, mode, side):
    dtype, setting, _ = MODES[mode]
    input, offset, weight, *_ = placed(
        convolution_arguments(2, (32, 64), (side, side), (3, 3), 2, 2), device, dtype
    )
    with setting():
        expected = derivatives(myop.deform_conv2d, [input, offset, weight], 1)
        offset[1, 18 + 5, 3, 4] = math.nan
        out, grad_input, grad_offset, _ = derivatives(myop.deform_conv2d, [input, offset, weight], 1)
    expected[0][1, 32:, 3, 4] = math.nan
    torch.testing.assert_close(out, expected[0], rtol=0, atol=0, equal_nan=True)
    assert grad_input.isfinite().all()
    grad_offset[1, 22:24, 3, 4] = expected[2][1, 22:24, 3, 4]
    assert torch.equal(grad_offset, expected[2])


@pytest.mark.parametrize(("batch", "channels"), [(1, 1), (8, 32)])
def test_float16_keeps_its_positions_and_its_sums(device, batch, channels):
    columns = torch.arange(4096, device=device)
    row = (columns % 2).half().expand(batch, channels, 1, -1).requires_grad_()
    weight = row.new_full((channels, channels, 1, 1), 1 / channels)
    offset = row.new_tensor([0, 0.25]).view(1, 2, 1, 1).expand(batch, 2, 1, 4096)
    assert myop.deform_conv2d(row, offset, weight)[0, 0, 0, 1200] == 0.25

    to_one_pixel = torch.stack([0 * columns, 7 - columns]).float().view(1, 2, 1, -1).expand_as(offset)
    (grad,) = torch.autograd.grad(myop.deform_conv2d(row, to_one_pixel, weight).sum(), row)
    assert grad[0, :, 0].eq(4096 * (columns == 7)).all()


def test_groups_and_offset_groups_need_not_nest(device):
    input = (10 * torch.arange(6.0)[:, None] + torch.arange(4)).view(1, 6, 1, 4).to(device)
    offset = input.new_tensor([0, 0, 0, 1, 0, 2]).view(1, 6, 1, 1).expand(1, 6, 1, 4)
    assert myop.deform_conv2d(input, offset, input.new_ones(2, 3, 1, 1))[0, :, 0, 0].tolist() == [31, 125]


def test_a_double_offset_is_not_rounded(device):
    input = torch.arange(3.0, device=device).view(1, 1, 1, 3) ** 2
    offset = (
        torch.tensor([0, 1 - 1e-12], dtype=torch.float64, device=device).view(1, 2, 1, 1).requires_grad_()
    )
    out = myop.deform_conv2d(input, offset, input.new_ones(1, 1, 1, 1), stride=3)
    assert torch.autograd.grad(out, offset)[0][0, 1].item() == 1  # from 1 on, the slope is 3
