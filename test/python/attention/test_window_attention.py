"""window_attention: known results, every kernel's sizes, and the softmax at its limits."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel

import myop
from attention import inputs
from bench.timing import peak_bytes
from helpers import (
    FLOATS,
    NEEDS_CUDA,
    as_leaves,
    assert_close,
    assert_equal,
    assert_matches_float64,
    derivatives,
    deterministic,
    dtype_name,
    has_tensor_cores,
    launched_kernels,
    load_case,
    placed,
)
from myop import reference

pytestmark = pytest.mark.kernel

# Windows that end before, on and after the edges of the kernels' tiles, and some that span several.
SIZES = [1, 15, 0, 16, 17, 2, 1, 1, 31, 33, 0, 0, 3, 70, 1, 32, 5]


def by_position(function, arguments, **options):
    def call(*tensors):
        return function(**dict(zip(arguments, tensors, strict=True)), **options)

    return call


def assert_matches(arguments, expected=reference.window_attention, **options):
    options.setdefault("radial_step", inputs.RADIAL_STEP)
    ours, theirs = (by_position(f, arguments, **options) for f in (myop.window_attention, expected))
    assert_matches_float64(ours, theirs, list(arguments.values()), 1, roundings=4)


@pytest.mark.parametrize("name", ["cubic", "shifted", "spherical"])
def test_conformance(device, data_folder, name):
    case = load_case(data_folder, f"attention_{name}", device)
    sides, shift = case["window_size"].tolist(), bool(case["shift"])
    order, offsets = myop.window_partition(case["xyz"], case["batch"], sides, shift)
    bins = myop.window_bins(case["xyz"], sides, case["bin_size"].tolist(), shift)
    radius = case["xyz"][:, 2] if name == "spherical" else None
    names = ["q", "k", "v", "table_q", "table_k", "table_v"]
    leaves = as_leaves(case[key] for key in names)

    assert_close(myop.window_attention(*leaves[:3], offsets, order), case["out_without_tables"])
    out = myop.window_attention(
        *leaves[:3], offsets, order, bins, *leaves[3:], radius, float(case["radial_step"])
    )
    assert_close(out, case["out"])
    for key, grad in zip(names, torch.autograd.grad(out, leaves, case["grad_out"]), strict=True):
        assert_close(grad, case[f"grad_{key}"])


@pytest.mark.parametrize("length", [0, 47])
def test_a_window_of_5000_points_averages_its_values(device, length):
    zeros = torch.zeros(5000, 1, 16, device=device)
    values = torch.arange(5000.0, device=device)[:, None, None].expand_as(zeros)
    tables = {"bins": zeros[:, 0, :3].int(), "table_v": zeros.new_zeros(length, 3, 1, 16)} if length else {}
    out = myop.window_attention(
        zeros, torch.randn_like(zeros), values, torch.tensor([0, 5000], device=device), **tables
    )
    torch.testing.assert_close(out, torch.full_like(out, 2499.5), rtol=1e-6, atol=0)


def dense_masked_attention(q, k, v, offsets, order, bins, table_q, table_k, table_v, radial_step):
    window = torch.empty_like(order).index_copy(0, order, torch.repeat_interleave(offsets.diff()))
    entries = (bins[:, None] - bins + (len(table_q) - 1) // 2).clamp(0, len(table_q) - 1)
    at_q, at_k, at_v = (table[entries, torch.arange(3)].sum(2) for table in (table_q, table_k, table_v))
    scores = (q[:, None] * (k + at_q) / math.sqrt(q.shape[2]) + k * at_k).sum(3)
    weights = scores.masked_fill((window[:, None] != window)[..., None], -math.inf).softmax(1)
    return (weights[..., None] * (v + at_v)).sum(1)


@pytest.mark.parametrize(("heads", "channels"), [(12, 64), (3, 24), (5, 7)])
def test_equals_dense_masked_attention(device, heads, channels):
    arguments = inputs.windows(inputs.offsets_of([3, 37, 1, 9]), heads, channels, length=64)
    assert_matches(placed(arguments, device), dense_masked_attention)


@pytest.mark.parametrize("dtype", FLOATS, ids=dtype_name)
@pytest.mark.parametrize("channels", [1, 16, 20, 32, 50, 64, 70, 128, 130])
@pytest.mark.parametrize("length", [0, 47])
def test_head_sizes(device, dtype, channels, length):
    assert_matches(placed(inputs.windows(inputs.offsets_of(SIZES), 2, channels, length), device, dtype))


# On an H100, 110 entries split the queries' backward pass in two, and 200 leave it to the general kernel.
@pytest.mark.parametrize("length", [1, 2, 6, 48, 49, 65, 110, 200, 300])
@pytest.mark.parametrize(("radial", "tables"), [(False, "qkv"), (True, "qkv"), (False, "v")])
def test_table_lengths(device, length, radial, tables):
    arguments = placed(inputs.windows(inputs.offsets_of(SIZES), 2, 16, length, radial, tables=tables), device)
    assert_matches(arguments)
    with deterministic():
        assert_matches(arguments)


@pytest.mark.parametrize("dtype", FLOATS, ids=dtype_name)
@pytest.mark.parametrize("channels", [3, 24, 80, 132])
def test_long_tables_at_any_head_size(device, dtype, channels):
    arguments = placed(inputs.windows(inputs.offsets_of(SIZES), 3, channels, 260, radial=True), device, dtype)
    assert_matches(arguments)
    with deterministic():
        first, second = (
            derivatives(by_position(myop.window_attention, arguments, radial_step=1), arguments.values(), 1)
            for _ in range(2)
        )
    assert_equal(first, second)


@settings(max_examples=25)
@given(
    sizes=st.lists(st.integers(0, 4) | st.integers(0, 80), min_size=1, max_size=12),
    heads=st.integers(1, 3),
    channels=st.integers(1, 40),
    length=st.integers(0, 60),
    tables=st.sampled_from(["q", "k", "v", "qk", "qv", "kv", "qkv"]),
    radial=st.booleans(),
    ordered=st.booleans(),
    scale=st.sampled_from([None, 0.0, -0.3]),
)
def test_any_shape(device, sizes, heads, channels, length, tables, radial, ordered, scale):
    torch.manual_seed(0)
    arguments = inputs.windows(inputs.offsets_of(sizes), heads, channels, length, radial, ordered, tables)
    assert_matches(placed(arguments, device), scale=scale)


@pytest.mark.parametrize("length", [0, 47, 300])
@pytest.mark.parametrize("slope", [-3, 3])
@pytest.mark.parametrize("level", [-300, 0, 300])
def test_scores_far_from_zero(device, length, slope, level):
    """Scores that start anywhere and keep rising or falling, so that the online softmax must follow."""
    arguments = inputs.windows(inputs.offsets_of([5, 90, 40]), 1, 16, length, ordered=False, tables="v")
    arguments["q"][..., 0] = 1
    arguments["k"][:, 0, 0] = level + slope * torch.arange(135)
    tensors = list(placed(arguments, device).values())
    ours = derivatives(by_position(myop.window_attention, arguments, scale=1.0), tensors, 1)
    expected = derivatives(
        by_position(reference.window_attention, arguments, scale=1.0), arguments.values(), 1
    )
    for index, (found, wanted) in enumerate(zip(ours, expected, strict=True)):
        # The gradient to q is a difference of terms that are as large as the keys.
        assert (found.cpu() - wanted).norm() <= (2e-2 if index == 1 else 3e-4) * wanted.norm()


@pytest.mark.parametrize("length", [0, 47, 300])
@pytest.mark.parametrize("poisoned", ["q", "k", "v", "grad"])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_window_keeps_its_nan_to_itself(device, length, poisoned, value):
    arguments = placed(inputs.windows(inputs.offsets_of(SIZES), 2, 16, length, ordered=False), device)
    arguments["grad"] = torch.randn_like(arguments["q"])
    start = sum(SIZES[:5])  # of the window of two points

    def run():
        given = {name: t for name, t in arguments.items() if name != "grad"}
        given |= zip("qkv", as_leaves(given[name] for name in "qkv"), strict=True)
        out = myop.window_attention(**given)
        return torch.stack(
            [out, *torch.autograd.grad(out, [given[name] for name in "qkv"], arguments["grad"])]
        )

    clean = run()
    arguments[poisoned][start, 0, 3] = value
    wild = run()
    assert not wild[:, start : start + 2, 0].isfinite().all()
    wild[:, start : start + 2, 0] = clean[:, start : start + 2, 0]
    assert_close(wild, clean)


def test_a_key_at_minus_infinity_gets_no_weight(device):
    q, k, v = torch.rand(3, 2, 1, 4, dtype=torch.float64, device=device)
    k[1, 0, 0] = -math.inf
    assert_close(myop.window_attention(q, k, v, torch.tensor([0, 2], device=device)), v[:1].expand_as(v))


@pytest.mark.parametrize("length", [100.0, 3e4])
def test_the_cpus_backward_weights_sum_to_one_at_large_scores(length):
    q, k, v = as_leaves(
        [length * torch.randn(600, 1, 16), length * torch.randn(600, 1, 16), torch.randn(600, 1, 16)]
    )
    out = myop.window_attention(q, k, v, torch.arange(0, 601, 5))
    grads = torch.autograd.grad(out.sum(), (q, k, v))
    assert all(grad.isfinite().all() for grad in grads)
    assert_close(grads[2].view(120, 5, 16).mean(1), torch.ones(120, 16))


def radial_entries(radius, step, length, device):
    """The entry that point 0 takes for each other point, read off a value table that holds its own index."""
    count = len(radius)
    pairs = torch.stack([radius[:1].expand(count), radius], 1).flatten().to(device)
    zeros = torch.zeros(2 * count, 1, 1, device=device)
    keys = torch.tensor([0.0, 100.0], device=device).repeat(count).view_as(zeros)
    table = torch.zeros(length, 3, 1, 1, device=device)
    table[:, 2, 0, 0] = torch.arange(length)
    offsets = torch.arange(0, 2 * count + 1, 2, device=device)
    bins = zeros.view(-1, 1).expand(-1, 3).int()
    out = myop.window_attention(zeros + 1, keys, zeros, offsets, None, bins, None, None, table, pairs, step)
    return out.flatten()[::2].round().int().tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=dtype_name)
@pytest.mark.parametrize("step", [0.25, 3.0, 7.0, 49.0])
def test_radial_edges(device, dtype, step):
    edges = step * torch.tensor([1, 2, 4, 6, 10, 14, 22, 30], dtype=dtype)
    special = torch.tensor([0, math.nan, -math.inf, math.inf, 1e-30], dtype=dtype)
    entries = radial_entries(torch.cat([special, -edges, edges, -0.999 * edges]), step, 48, device)
    assert entries[:5] == [24, 24, 47, 0, 23]
    assert entries[5:] == [*range(25, 33), *range(22, 14, -1), *range(24, 32)]


def test_a_float64_radius_is_not_rounded(device):
    radius = 1e9 + torch.tensor([0, -1, -2], dtype=torch.float64)
    assert radial_entries(radius, 1.0, 48, device) == [24, 25, 26]


def test_bins_at_the_ends_of_int32(device):
    arguments = inputs.windows(inputs.offsets_of([40]), 1, 16, length=9)
    ends = torch.tensor([-(2**31), 3 - 2**31, -1, 0, 2**31 - 3, 2**31 - 1])
    arguments["bins"] = ends[torch.randint(6, (40, 3))]
    assert_matches(placed(arguments, device))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=dtype_name)
def test_float32_tables_are_not_lowered(device, dtype):
    zeros = torch.zeros(1, 1, 16, dtype=dtype, device=device)
    table = torch.zeros(1, 3, 1, 16, device=device)
    table[0, 0], table[0, 1] = 4096.25, -4096
    offsets, bins = torch.tensor([0, 1], device=device), torch.zeros(1, 3, dtype=torch.int32, device=device)
    assert myop.window_attention(zeros, zeros, zeros, offsets, bins=bins, table_v=table).eq(0.25).all()


@pytest.mark.parametrize("shape", [(9, 0, 16), (9, 2, 0)])
def test_no_heads_or_no_channels(device, shape):
    arguments = placed(inputs.windows(inputs.offsets_of([9]), *shape[1:], length=5), device)
    found = derivatives(by_position(myop.window_attention, arguments), arguments.values(), 1)
    assert [t.shape for t in found] == [shape] * 4 + [(5, 3, *shape[1:])] * 3


def test_offsets_are_checked_even_without_points():
    nothing = torch.zeros(0, 1, 16)
    with pytest.raises(IndexError, match="offsets must rise from 0 to 0"):
        myop.window_attention(nothing, nothing, nothing, torch.tensor([0, 9]))


def test_views_of_a_packed_qkv_are_not_copied(device):
    packed = torch.randn(4000, 3, 4, 32, device=device)
    q, k, v = packed[:, :, 1:].unbind(1)
    offsets = torch.arange(0, 4001, 20, device=device)
    assert torch.equal(
        myop.window_attention(q, k, v, offsets),
        myop.window_attention(q.clone(), k.clone(), v.clone(), offsets),
    )
    assert peak_bytes(lambda: myop.window_attention(q, k, v, offsets), device) < 1.5 * q.nbytes


@NEEDS_CUDA
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=dtype_name)
@pytest.mark.parametrize(
    ("sizes", "channels", "scale"),
    [
        ([256] * 3, 16, None),
        ([384], 32, None),
        ([384, 100, 668, 384], 64, 0.05),
        ([777], 72, 0.05),
        ([300, 299, 301, 300, 0, 600], 24, None),
        ([10, 260, 510], 8, None),
        ([260, 260], 16, -0.3),
    ],
)
@pytest.mark.parametrize("heads", [1, 2])
def test_large_windows_that_may_be_equal_on_cuda(dtype, sizes, heads, channels, scale):
    arguments = placed(
        inputs.windows(inputs.offsets_of(sizes), heads, channels, ordered=False), "cuda", dtype
    )
    assert_matches(arguments, scale=scale)
    with deterministic():
        assert_matches(arguments, scale=scale)


@NEEDS_CUDA
@pytest.mark.parametrize("size", [500, 512])
def test_equal_large_windows_take_flash_attention_on_cuda(size):
    qkv, offsets = torch.randn(4 * size, 3, 2, 32, device="cuda").half(), inputs.offsets_of([size] * 4).cuda()
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
        launched = launched_kernels(lambda: myop.window_attention(*qkv.unbind(1), offsets))
    kernel = "cudnn" if size == 512 and torch.__version__ >= (2, 11) else "flash_fwd"
    assert (kernel in launched) == has_tensor_cores()
    copies = [t.contiguous() for t in qkv.unbind(1)]
    assert torch.equal(
        myop.window_attention(*qkv.unbind(1), offsets), myop.window_attention(*copies, offsets)
    )


@NEEDS_CUDA
def test_sdpa_with_a_gradient_in_another_layout_does_not_disturb_it_on_cuda():
    arguments = placed(inputs.windows(inputs.offsets_of([256] * 3), 4, 32, ordered=False), "cuda", torch.half)
    batched = as_leaves(arguments[name].view(3, 256, 4, 32).transpose(1, 2) for name in "qkv")
    out = torch.nn.functional.scaled_dot_product_attention(*batched)
    out.backward(torch.randn(out.shape).to(out))
    assert_matches(arguments)
