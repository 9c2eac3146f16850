"""depthconv and depth_avg_pool, beyond the common rules."""

import contextlib
import functools
import math
import random
import timeit

import pytest
import torch
from torch.nn import functional

import myop
from helpers import (
    FLOATS,
    NEEDS_CUDA,
    as_leaves,
    assert_close,
    assert_equal,
    derivatives,
    deterministic,
    dtype_name,
    in_float64,
    load_case,
    tf32,
)
from myop import reference

pytestmark = pytest.mark.kernel

FORMATS = {"nchw": torch.contiguous_format, "channels_last": torch.channels_last}
for_formats = pytest.mark.parametrize("memory_format", FORMATS.values(), ids=FORMATS)
for_floats = pytest.mark.parametrize("dtype", FLOATS, ids=dtype_name)

# The relative L2 error allowed. TF32 has the precision of float16.
ERRORS = {torch.float64: 1e-13, torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def depth_with_holes(images, height, width):
    depth = torch.randn(images, 1, height, width)
    kinds = torch.randint(24, depth.shape)
    for kind, value in enumerate([math.nan, math.inf, -math.inf, 0.0]):
        depth[kinds == kind] = value
    return depth


def draw_convolution(seed):
    """The shapes of input and weight, and the options."""
    draw = random.Random(seed)
    kernel, stride, dilation, padding = (
        [draw.choice(values) for _ in "yx"]
        for values in ([1, 2, 3, 3, 4, 5], [1, 1, 2, 3, 4], [1, 1, 2, 3], [0, 1, 2, 5])
    )
    sides = [
        max(d * (k - 1) + 1 - 2 * p, 1) + draw.randrange(20)
        for k, d, p in zip(kernel, dilation, padding, strict=True)
    ]
    groups = draw.choice([1, 1, 2, 3])
    inputs, outputs = (draw.choice([1, 3, 4, 8, 16, 21, 32, 72]) for _ in range(2))
    if seed % 4 == 0:
        groups, inputs, outputs = inputs, 1, 1
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return (draw.randint(1, 3), groups * inputs, *sides), (groups * outputs, inputs, *kernel), options


def draw_pooling(seed):
    draw = random.Random(seed)
    kernel, stride = ([draw.randint(1, most) for _ in "yx"] for most in (6, 4))
    padding = [draw.randint(0, k // 2) for k in kernel]
    sides = [max(k - 2 * p, 1) + draw.randrange(20) for k, p in zip(kernel, padding, strict=True)]
    shape = (draw.randint(1, 3), draw.choice([1, 3, 4, 8, 21, 40]), *sides)
    return shape, {"kernel_size": kernel, "stride": stride, "padding": padding}


def features(shape, device, dtype, memory_format):
    return torch.randn(shape).to(device, dtype, memory_format=memory_format)


def convolution_inputs(shape, weight_shape, device, dtype, memory_format):
    return [
        features(shape, device, dtype, memory_format),
        depth_with_holes(shape[0], *shape[2:]).to(device),
        features(weight_shape, device, dtype, memory_format) / math.prod(weight_shape[1:]) ** 0.5,
        torch.randn(weight_shape[0]).to(device, dtype),
    ]


def assert_near_reference(name, inputs, options, precision=None):
    """The result and every gradient."""
    ours, theirs = (functools.partial(getattr(module, name), **options) for module in (myop, reference))
    with deterministic():
        found = derivatives(ours, inputs, 1)
    wanted = derivatives(theirs, [tensor.double() for tensor in inputs], 1)
    names = ["out", "input", "depth", "weight", "bias"][: 1 + len(inputs)]
    for actual, expected, what in zip(found, wanted, names, strict=True):
        allowed = max(ERRORS[actual.dtype], ERRORS[precision or inputs[0].dtype])
        if actual.dtype.itemsize > inputs[0].dtype.itemsize or what == "depth":
            allowed = max(allowed, 1e-7)
        # The floor is for the gradients with few elements, whose terms may happen to cancel.
        scale = max(float(expected.norm()), 4)
        assert (actual - expected).norm() <= allowed * scale, (what, [t.shape for t in inputs], options)


@for_floats
@for_formats
def test_random_convolutions_match_the_reference(device, dtype, memory_format):
    for seed in range(40):
        shape, weight_shape, options = draw_convolution(seed)
        inputs = convolution_inputs(shape, weight_shape, device, dtype, memory_format)
        assert_near_reference("depthconv", inputs, options | {"alpha": 0.8})


@NEEDS_CUDA
@for_formats
def test_random_convolutions_as_tf32_on_cuda(memory_format):
    for seed in range(40):
        shape, weight_shape, options = draw_convolution(seed)
        inputs = convolution_inputs(shape, weight_shape, "cuda", torch.float32, memory_format)
        with tf32():
            assert_near_reference("depthconv", inputs, options, precision=torch.float16)


# Each passes the edge of some tile, block or table.
LAYERS = {
    "wide": ((2, 200, 13, 11), (328, 200, 3, 3), {"padding": 1}),
    "wide_groups": ((1, 256, 9, 9), (528, 128, 2, 3), {"groups": 2}),
    "split_inputs": ((1, 448, 15, 10), (70, 448, 3, 3), {"padding": 1}),
    "split_groups": ((2, 640, 9, 12), (528, 320, 3, 3), {"padding": 5, "dilation": 5, "groups": 2}),
    "split_strided": ((1, 40, 11, 9), (520, 40, 5, 5), {"padding": 2, "stride": 2}),
    "many_pixels": ((3, 64, 40, 37), (128, 64, 3, 3), {"padding": 1}),
    "dilated": ((1, 16, 30, 70), (24, 16, 3, 3), {"padding": 12, "dilation": 12}),
    "only_padding": ((1, 8, 2, 3), (8, 8, 3, 3), {"padding": 20}),
    "stem": ((2, 3, 33, 30), (64, 3, 7, 7), {"padding": 3, "stride": 2}),
    "large_kernel": ((2, 8, 12, 12), (16, 8, 9, 8), {"padding": 3}),
    "huge_kernel": ((1, 8, 20, 20), (2, 8, 17, 17), {"padding": 1}),
    "huge_depthwise": ((2, 8, 20, 20), (8, 1, 17, 17), {"padding": 8, "groups": 8}),
    "many_depthwise": ((2, 200, 41, 30), (200, 1, 3, 3), {"padding": 1, "groups": 200}),
    "multiplier": ((2, 5, 9, 9), (15, 1, 3, 3), {"groups": 5}),
    "head": ((2, 80, 9, 14), (4, 80, 3, 3), {"padding": 4, "stride": (1, 2)}),
    "head_in_padding": ((1, 16, 1, 1), (1, 16, 3, 3), {"padding": 4, "stride": 7}),
    "max_taps": ((2, 16, 70, 70), (256, 16, 7, 7), {"padding": 3}),
    "patches": ((1, 3, 17, 16), (8, 3, 8, 8), {"stride": 8}),
    "overlapping_patches": ((2, 10, 23, 19), (6, 5, 7, 6), {"stride": (4, 5), "padding": 3, "groups": 2}),
    "dilated_patches": ((1, 6, 30, 31), (6, 1, 5, 4), {"stride": 5, "dilation": (2, 3), "groups": 6}),
    "huge_strided_depthwise": (
        (3, 37, 24, 50),
        (37, 1, 16, 35),
        {"padding": 3, "stride": (1, 2), "groups": 37},
    ),
    "narrow_groups": ((2, 24, 19, 21), (18, 4, 3, 3), {"padding": 1, "stride": (2, 1), "groups": 6}),
    "narrow_long_rows": ((2, 3, 4, 300), (5, 3, 3, 7), {"padding": (1, 9), "dilation": (1, 3)}),
    "narrow_long_strided_rows": ((1, 6, 3, 530), (18, 3, 2, 5), {"padding": 2, "stride": 2, "groups": 2}),
    "narrow_far_taps": ((2, 4, 5, 200), (4, 4, 2, 3), {"padding": (0, 80), "dilation": (2, 90)}),
    "narrow_columns": ((3, 4, 150, 1), (4, 4, 3, 3), {"padding": 1}),
}


@for_formats
@for_floats
@pytest.mark.parametrize("layer", LAYERS)
def test_layers_match_the_reference(device, layer, dtype, memory_format):
    shape, weight_shape, options = LAYERS[layer]
    inputs = convolution_inputs(shape, weight_shape, device, dtype, memory_format)
    assert_near_reference("depthconv", inputs, options)
    if device.type == "cuda" and dtype == torch.float32:
        with tf32():
            assert_near_reference("depthconv", inputs, options, precision=torch.float16)


# Wide tiles are chosen only where they fill the GPU.
@NEEDS_CUDA
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=dtype_name)
@pytest.mark.parametrize("outputs", [128, 256])
def test_wide_tiles_match_the_reference_on_cuda(dtype, outputs):
    inputs = convolution_inputs((2, 192, 70, 70), (outputs, 192, 3, 3), "cuda", dtype, torch.channels_last)
    precision = torch.float16 if dtype == torch.float32 else dtype
    with tf32():
        assert_near_reference("depthconv", inputs, {"padding": 1}, precision)


@for_floats
@for_formats
def test_random_poolings_match_the_reference(device, dtype, memory_format):
    large = [
        ((2, 8, 19, 18), {"kernel_size": [19, 18], "stride": [19, 18]}),
        ((2, 35, 19, 18), {"kernel_size": [19, 18]}),
        ((2, 5, 9, 14), {"kernel_size": [7, 8], "stride": [2, 3], "padding": [0, 1]}),
        ((1, 5, 30, 40), {"kernel_size": [17, 20], "padding": [8, 3]}),
        ((2, 3, 5, 70), {"kernel_size": [2, 37], "stride": [1, 9], "padding": [1, 18]}),
    ]
    for shape, options in [*map(draw_pooling, range(30)), *large]:
        depth = depth_with_holes(shape[0], *shape[2:]).to(device)
        inputs = [features(shape, device, dtype, memory_format), depth]
        assert_near_reference("depth_avg_pool", inputs, options | {"alpha": 1.5})


@pytest.mark.parametrize("level", [0.0, 2.5, math.nan])
def test_constant_depth_gives_the_ordinary_operations(device, level):
    def assert_same(ours, theirs, tensors, options):
        depth = torch.full_like(tensors[0][:, :1], level)
        found = derivatives(lambda input, *rest: ours(input, depth, *rest, **options), tensors, 1)
        wanted = derivatives(functools.partial(theirs, **options), in_float64(tensors), 1)
        for actual, expected in zip(found, wanted, strict=True):
            assert_close(actual, expected)

    for seed in range(100, 125):
        shape, weight_shape, options = draw_convolution(seed)
        tensors = [torch.randn(size, device=device) for size in (shape, weight_shape, weight_shape[0])]
        assert_same(myop.depthconv, functional.conv2d, tensors, options)
        shape, options = draw_pooling(seed)
        assert_same(myop.depth_avg_pool, functional.avg_pool2d, [torch.randn(shape, device=device)], options)


@pytest.mark.parametrize("groups", [1, 2])
def test_full_gradcheck_with_holes(device, groups):
    inputs = convolution_inputs(
        (1, 2, 4, 5), (2, 2 // groups, 2, 3), device, torch.float64, torch.channels_last
    )
    holes = ~inputs[1].isfinite()
    inputs[1] = torch.randn_like(inputs[1], dtype=torch.float64)

    def both(input, depth, weight, bias):
        depth = depth.masked_fill(holes, math.nan)
        return (
            myop.depthconv(input, depth, weight, bias, (1, 2), (2, 1), (3, 1), groups, 0.9),
            myop.depth_avg_pool(input, depth, (4, 3), (1, 2), (2, 1), 0.9),
        )

    assert torch.autograd.gradcheck(both, as_leaves(inputs))


@pytest.mark.parametrize("name", ["depthconv", "depth_avg_pool"])
def test_matches_depth_aware_cnn(device, data_folder, name):
    case = load_case(data_folder, name, device)
    tensors = {key: case[key].requires_grad_() for key in ("input", "depth", "weight") if key in case}
    options = {key: int(value) for key, value in case.items() if value.dim() == 0}
    found = {"out": getattr(myop, name)(**tensors, **options)}
    if "grad_out" in case:
        found["out"].backward(case["grad_out"])
        found |= {"grad_input": tensors["input"].grad, "grad_weight": tensors["weight"].grad}
    for key, actual in found.items():
        assert (actual - case[key]).norm() <= 1e-5 * case[key].norm()


@pytest.mark.parametrize(("alpha", "expected"), [(1, 4.471518), (8.3, 3.000994), (0, 7)])
def test_alpha_by_hand(device, alpha, expected):
    input, depth, weight = torch.tensor([[1.0, 2, 4], [1, 1, 2], [1, 1, 1]], device=device).view(
        3, 1, 1, 1, 3
    )
    assert myop.depthconv(input, depth, weight, alpha=alpha).item() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("depths", "alpha", "expected"),
    [
        ([math.nan, 1, 2], 1, 3 + 4 / math.e),
        ([5, math.inf, 9], 1, 7),
        ([0, 1, 1], 1, 6 + 1 / math.e),
        ([-3e38, 3e38, 3e38], 0, 7),
        ([-3e38, 3e38, 3e38], 3e38, 6),
    ],
)
def test_holes_and_extremes_by_hand(device, depths, alpha, expected):
    input, depth = torch.tensor([[1.0, 2, 4], depths], device=device).view(2, 1, 1, 1, 3)
    out = myop.depthconv(input, depth.requires_grad_(), torch.ones_like(input), alpha=alpha)
    assert out.item() == pytest.approx(expected)
    (grad,) = torch.autograd.grad(out, depth)
    assert grad.isfinite().all()
    assert not grad[~depth.isfinite()].any()


@for_formats
def test_an_infinite_pixel_reaches_only_the_taps_that_lie_on_it(device, memory_format):
    input, depth, weight, _ = convolution_inputs(
        (2, 3, 6, 7), (2, 3, 3, 3), device, torch.float32, memory_format
    )
    input[0, 1, 2, 6] = math.inf
    grad = derivatives(myop.depthconv, [input, depth, weight], 1)[3]
    assert (~grad.isfinite()).any(0).nonzero().tolist() == [[1, 0, 2], [1, 1, 2], [1, 2, 2]]


def test_equal_depths_have_no_gradient(device):
    input, weight = torch.randn(2, 2, 2, 3, 3, device=device)
    depth = torch.ones(2, 1, 3, 3, device=device, requires_grad=True)
    (
        myop.depthconv(input, depth, weight, padding=1) + myop.depth_avg_pool(input, depth, 3, 1, 1)
    ).sum().backward()
    assert not depth.grad.any()


def test_float64_depth_is_not_rounded(device):
    depth = 1e9 + torch.tensor([0.0, 1, 2], dtype=torch.float64, device=device).view(1, 1, 1, 3)
    ones = torch.ones(2, 8, 1, 3, dtype=torch.float16, device=device)
    assert myop.depthconv(ones[:1], depth, ones)[0, 0].item() == pytest.approx(8 + 16 / math.e, rel=1e-3)


@pytest.mark.parametrize("input_format", FORMATS.values(), ids=FORMATS)
@pytest.mark.parametrize("weight_format", FORMATS.values(), ids=FORMATS)
def test_formats_are_those_of_conv2d(device, input_format, weight_format):
    input = features((2, 8, 6, 5), device, torch.float32, input_format)
    weight = features((4, 8, 3, 3), device, torch.float32, weight_format)
    depth = torch.randn(2, 1, 6, 5, device=device)
    for where in (device, "meta"):
        tensors = [tensor.to(where) for tensor in (input, depth, weight)]
        out, _, _, grad_weight = derivatives(myop.depthconv, tensors, 1)
        assert out.stride() == functional.conv2d(input, weight).stride()
        assert grad_weight.stride() == weight.stride()
        out, grad_input, _ = derivatives(lambda *pair: myop.depth_avg_pool(*pair, 3), tensors[:2], 1)
        assert out.stride() == functional.avg_pool2d(input, 3, 1).stride()
        assert grad_input.stride() == input.stride()
    assert_near_reference("depthconv", [input, depth, weight], {})


def test_a_view_of_channels_last_gives_the_result_of_a_copy(device):
    whole = features((2, 20, 9, 9), device, torch.bfloat16, torch.channels_last)
    weight = features((8, 8, 3, 3), device, torch.bfloat16, torch.channels_last)
    depth = torch.randn(2, 1, 9, 9, device=device)[:, :, 1:, ::2]
    view = whole[:, 3:11, 1:, ::2]
    copy = view.contiguous(memory_format=torch.channels_last)
    found, wanted = (derivatives(myop.depthconv, [input, depth, weight], 1) for input in (view, copy))
    assert_equal(found, wanted)


def test_pooling_without_channels(device):
    inputs = [torch.empty(2, 0, 3, 3, device=device), torch.randn(2, 1, 3, 3, device=device)]
    assert_near_reference("depth_avg_pool", inputs, {"kernel_size": 2})


@NEEDS_CUDA
def test_float16_accumulation_on_cuda_spares_the_weights_gradient(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", True)
    inputs = convolution_inputs((2, 16, 30, 30), (320, 16, 3, 3), "cuda", torch.float16, torch.channels_last)
    found, wanted = (derivatives(module.depthconv, inputs, 1)[3].float() for module in (myop, reference))
    assert (found - wanted).norm() <= ERRORS[torch.float16] * wanted.norm()


@NEEDS_CUDA
@pytest.mark.parametrize("for_convolutions", [False, True])
@pytest.mark.parametrize("for_products", [False, True])
def test_tf32_on_cuda_follows_the_setting_for_convolutions(monkeypatch, for_convolutions, for_products):
    inputs = convolution_inputs(
        (2, 64, 16, 16), (64, 64, 3, 3), "cuda", torch.float32, torch.contiguous_format
    )
    wanted = derivatives(reference.depthconv, [tensor.double() for tensor in inputs], 1)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", for_products)
    with tf32() if for_convolutions else contextlib.nullcontext():
        found = derivatives(myop.depthconv, inputs, 1)
    errors = [
        float((ours - theirs).norm() / theirs.norm()) for ours, theirs in zip(found, wanted, strict=True)
    ]
    assert max(errors) < (1e-3 if for_convolutions else 1e-5)


def depth_gradient_seconds(side, groups, dtype, memory_format):
    weight = torch.randn(64, 64 // groups, 3, 3).to(dtype)
    input = torch.randn(1, 64, side, side).to(dtype, memory_format=memory_format)
    depth = torch.rand(1, 1, side, side, requires_grad=True)
    out = myop.depthconv(input, depth, weight, padding=1, groups=groups)
    return min(timeit.repeat(lambda: out.backward(out, retain_graph=True), number=1, repeat=3))


def test_the_cpus_depth_gradient_is_not_far_slower_in_bfloat16():
    seconds = functools.partial(depth_gradient_seconds, 160, 1, memory_format=torch.channels_last)
    assert seconds(torch.bfloat16) < 0.2 + 8 * seconds(torch.float32)


@pytest.mark.parametrize("groups", [1, 2])
def test_the_cpus_depth_gradient_is_not_far_slower_in_nchw(groups):
    seconds = functools.partial(depth_gradient_seconds, 48, groups, torch.bfloat16)
    assert seconds(torch.contiguous_format) < 0.2 + 50 * seconds(torch.channels_last)
