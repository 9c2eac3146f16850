"""Sparse convolution and pooling against dense torch, and on the inputs that go wrong."""

import contextlib
import itertools
import math
import random

import pytest
import torch
from torch.nn import functional

import myop
from helpers import (
    NEEDS_CUDA,
    as_leaves,
    assert_close,
    assert_equal,
    assert_matches_float64,
    derivatives,
    deterministic,
    in_float64,
    tf32,
)
from myop import reference
from sparse.inputs import distinct_sites, line, submanifold
from sparse.rows import GRID, STRIDED, random_sites

pytestmark = pytest.mark.kernel


def dense_layer(dense, weight, transposed, stride, padding, dilation, output_padding, groups):
    """torch's own, on [B, C, ...]. On four axes it is a sum of layers on three."""
    dims = len(stride)
    if dims < 4 and not transposed:
        return getattr(functional, f"conv{dims}d")(
            dense, weight.movedim(-1, 1), None, stride, padding, dilation, groups
        )
    if dims < 4:
        by_input = weight.unflatten(0, (groups, -1)).movedim(-1, 1).flatten(0, 1)
        return getattr(functional, f"conv_transpose{dims}d")(
            dense, by_input, None, stride, padding, output_padding, groups, dilation
        )
    size, loss = dense.shape[2], (weight.shape[1] - 1) * dilation[0] - 2 * padding[0]
    length = (
        (size - 1) * stride[0] + loss + output_padding[0] + 1
        if transposed
        else (size - loss - 1) // stride[0] + 1
    )
    planes = [0] * length
    for own, other, tap in itertools.product(range(length), range(size), range(weight.shape[1])):
        fine, coarse = (own, other) if transposed else (other, own)
        meets = fine == coarse * stride[0] - padding[0] + tap * dilation[0]
        if meets or (other, tap) == (0, 0):
            rest = stride[1:], padding[1:], dilation[1:], output_padding[1:]
            planes[own] = planes[own] + meets * dense_layer(
                dense[:, :, other], weight[:, tap], transposed, *rest, groups
            )
    return torch.stack(planes, 2)


def at_sites(dense, indices):
    return dense.movedim(1, -1)[tuple(indices.long().T)]


def spread(features, indices, shape):
    return (
        features.new_zeros(2, *shape, features.shape[1])
        .index_put(tuple(indices.long().T), features)
        .movedim(-1, 1)
    )


@pytest.mark.parametrize("kind", ["submanifold", "strided", "transposed", "inverse"])
@pytest.mark.parametrize("seed", range(16))
def test_a_random_geometry_equals_dense_torch(device, kind, seed):
    rng, dims = random.Random(f"{kind} {seed}"), 1 + seed % 4

    def draw(*choices):
        return [rng.choice(choices) for _ in range(dims)]

    kernel, dilation = (
        draw(1, 3, 3, 5 if dims < 4 else 1) if kind == "submanifold" else draw(1, 2, 3, 4 if dims < 4 else 2),
        draw(1, 1, 2, 3),
    )
    spans = [(size - 1) * gap for size, gap in zip(kernel, dilation, strict=True)]
    shape = [span + rng.randint(1, 12 // dims) for span in spans]
    stride, padding = draw(1, 2, 2, 3), [rng.randint(0, span // 2) for span in spans]
    extra = [rng.randrange(step) if kind == "transposed" else 0 for step in stride]
    groups, inputs, outputs = rng.choice([(1, 3, 5), (1, 1, 1), (2, 2, 3), (3, 1, 1), (2, 1, 2)])
    sites = distinct_sites(rng.randint(1, min(2 * math.prod(shape), 60)), shape).to(device)

    if kind == "submanifold":
        stride, padding = [1] * dims, [span // 2 for span in spans]
        out_sites, out_shape, (neighbors, plan), reverse = (
            sites,
            shape,
            myop.submanifold_map(sites, shape, 2, kernel, dilation),
            None,
        )
    else:
        window = stride, padding, dilation, extra
        out_sites, neighbors, reverse, plan = myop.strided_map(
            sites, shape, 2, kernel, *window, kind == "transposed"
        )
        ones = torch.ones(len(sites), 1, dtype=torch.float64), torch.ones(1, *kernel, 1, dtype=torch.float64)
        reached = dense_layer(spread(ones[0], sites.cpu(), shape), ones[1], kind == "transposed", *window, 1)[
            :, 0
        ]
        assert out_sites.tolist() == reached.nonzero().tolist()
        out_shape = reached.shape[1:]
    if kind == "inverse":
        extra = [
            (size + 2 * margin - span - 1) % step
            for size, margin, span, step in zip(shape, padding, spans, stride, strict=True)
        ]
        sites, out_sites, shape = out_sites, sites, out_shape

    def ours(features, weight, bias):
        return myop.sparse_conv(
            features, weight, neighbors, reverse, plan, bias, None, groups, kind == "inverse"
        )

    def dense(features, weight, bias):
        transposed = kind in ("transposed", "inverse")
        out = dense_layer(
            spread(features, sites.cpu(), shape), weight, transposed, stride, padding, dilation, extra, groups
        )
        return at_sites(out, out_sites.cpu()) + bias

    sizes = (len(sites), groups * inputs), (groups * outputs, *kernel, inputs), (groups * outputs,)
    tensors = [torch.randn(size, dtype=torch.float64, device=device) for size in sizes]
    assert_matches_float64(ours, dense, tensors, order=1)
    assert torch.autograd.gradcheck(ours, as_leaves(tensors), fast_mode=True)


@pytest.mark.parametrize("dims", [1, 2, 3])
@pytest.mark.parametrize(("kernel", "stride", "padding"), [(2, 2, 0), (3, 2, 1), (3, 1, 1)])
def test_pooling_equals_dense_torch_over_the_active_sites(device, dims, kernel, stride, padding):
    shape = [7] * dims
    sites = distinct_sites(2 * 7**dims // 3, shape)
    out_sites, neighbors, _, _ = myop.strided_map(sites.to(device), shape, 2, [kernel], [stride], [padding])
    active = spread(torch.ones(len(sites), 1, dtype=torch.float64), sites, shape)

    def pooled(name, dense):
        return at_sites(
            getattr(functional, f"{name}_pool{dims}d")(dense, kernel, stride, padding), out_sites.cpu()
        )

    # Small integers, of which many tie.
    features = [torch.randint(-3, 2, (len(sites), 5), device=device).double()]
    dense = {
        "max": lambda x: pooled("max", spread(x, sites, shape).where(active > 0, -math.inf)),
        "mean": lambda x: pooled("avg", spread(x, sites, shape)) / pooled("avg", active),
    }
    for reduce, expected in dense.items():
        assert_matches_float64(
            lambda x, reduce=reduce: myop.sparse_pool(x, neighbors, reduce), expected, features, 1
        )


@pytest.fixture(params=["float32", "tf32", "float16", "bfloat16", "float64"])
def dtype(request):
    with tf32() if request.param == "tf32" else contextlib.nullcontext():
        yield torch.float32 if request.param == "tf32" else getattr(torch, request.param)


# Each width of tile, partly filled ones, several of them, and depthwise layers.
CHANNELS = [(1, 4, 16), (1, 32, 32), (1, 16, 64), (1, 64, 64), (1, 96, 96), (1, 128, 128), (1, 72, 264),
            (1, 256, 256), (1, 37, 67), (3, 40, 72), (8, 4, 2), (64, 1, 1), (13, 1, 1)]  # fmt: skip


def assert_exact_on_small_integers(sites, grid, kind, kernel, dtype, groups, inputs, outputs):
    """Their sums are exact in every type until they are stored, so one lost or doubled term shows."""
    device = sites.device
    if kind in ("strided", "inverse"):
        _, neighbors, reverse, plan = myop.strided_map(sites, **grid, **STRIDED)
    else:
        (neighbors, plan), reverse = myop.submanifold_map(sites, **grid, kernel_size=kernel), None
    sources, rows = (len(neighbors), len(sites))[:: 1 if kind == "inverse" else -1]
    sizes = (
        (sources, groups * inputs),
        (groups * outputs, *kernel, inputs),
        (groups * outputs,),
        (rows, groups * outputs),
    )
    tensors = [torch.randint(-1, 2, size, device=device).to(dtype) for size in sizes]

    def layer(module):
        return lambda x, w, b, r: module.sparse_conv(
            x, w, neighbors, reverse, plan, b, r, groups, kind == "inverse", relu=True
        )

    found = []
    for module, kind_of_float in [(myop, dtype), (reference, torch.float64)]:
        leaves = as_leaves(t.to(kind_of_float) for t in tensors)
        out = layer(module)(*leaves)
        found.append([t.to(dtype) for t in (out, *torch.autograd.grad(out, leaves, leaves[3].detach()))])
    assert_equal(*found)


@pytest.mark.parametrize(("groups", "inputs", "outputs"), CHANNELS)
@pytest.mark.parametrize("kind", ["submanifold", "large", "strided", "inverse"])
def test_every_tile_is_exact_on_small_integers(device, dtype, kind, groups, inputs, outputs):
    sites = random_sites(700 if device.type == "cuda" else 150).to(device)
    kernel = [5, 3, 5] if kind == "large" else [3, 3, 3]
    assert_exact_on_small_integers(sites, GRID, kind, kernel, dtype, groups, inputs, outputs)


@NEEDS_CUDA
@pytest.mark.parametrize(
    ("groups", "inputs", "outputs"), [(1, 96, 96), (1, 128, 128), (1, 250, 256), (2, 72, 67)]
)
def test_wide_tiles_on_cuda(dtype, groups, inputs, outputs):
    """They are taken only where the rows fill the GPU."""
    count = 128 * torch.cuda.get_device_properties(0).multi_processor_count + 5
    sites = line(torch.randint(4 * count, (count,)).tolist(), "cuda")
    grid = {"shape": [4 * count], "batch_size": 1}
    assert_exact_on_small_integers(sites, grid, "submanifold", [3], dtype, groups, inputs, outputs)


def test_tf32_is_used_only_where_torch_allows_it(device):
    sites = distinct_sites(500, [8, 8, 8]).to(device)
    tensors = [torch.randn(500, 64, device=device), torch.randn(64, 3, 3, 3, 64, device=device)]

    def errors():
        def layer(features, weight):
            return submanifold(features, weight, sites.to(features.device), [8, 8, 8], 2)

        pairs = zip(derivatives(layer, tensors, 1), derivatives(layer, in_float64(tensors), 1), strict=True)
        return [float((ours.cpu() - exact).norm() / exact.norm()) for ours, exact in pairs]

    assert max(errors()) < 2e-6
    with tf32():
        assert max(errors()) < 4e-4


@pytest.mark.parametrize("mode", [contextlib.nullcontext, deterministic], ids=["fast", "deterministic"])
def test_thousands_of_rows_on_one_site(device, mode):
    sites = line([0] * 3000 + [1, 2], device)
    features = torch.ones(len(sites), 8, dtype=torch.float16, device=device, requires_grad=True)
    with mode():
        out = submanifold(features, torch.ones(8, 3, 8, device=device).half(), sites, [3])
        (grad,) = torch.autograd.grad(out, features, torch.ones_like(out) / 8)
    assert grad[[0, 1, 2999, 3000, 3001], 0].tolist() == [2, 1, 1, 3002, 2]


def test_a_map_for_inference_gives_the_same_gradients(device):
    sites = random_sites(300).to(device)
    tensors = [torch.randn(300, 4, device=device), torch.randn(6, 3, 3, 3, 4, device=device)]

    def layers(training):
        neighbors, plan = myop.submanifold_map(sites, **GRID, kernel_size=[3], training=training)
        strided = myop.strided_map(sites, **GRID, **STRIDED, training=training)[1:]
        return lambda x, w: (myop.sparse_conv(x, w, neighbors, None, plan), myop.sparse_conv(x, w, *strided))

    with deterministic():
        assert_equal(derivatives(layers(False), tensors, 1), derivatives(layers(True), tensors, 1))


def test_the_plan_of_another_map_is_refused(device):
    neighbors, _ = myop.submanifold_map(line([1, 2, 5], device), [7], 1, [3])
    _, plan = myop.submanifold_map(line([1], device), [7], 1, [3], training=False)
    with pytest.raises(RuntimeError, match="plan must come from the same map"):
        myop.sparse_conv(
            torch.ones(3, 1, device=device), torch.ones(1, 3, 1, device=device), neighbors, None, plan
        )


def column(values, device, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device=device)[:, None]


@pytest.fixture
def weight(device):
    return column([1, 10, 100], device)[None]


def test_a_line(device, weight):
    sites, features = line([1, 2, 5], device), column([1, 2, 3], device)
    assert submanifold(features, weight, sites, [7])[:, 0].tolist() == [210, 21, 30]
    out_sites, *kernel_map = myop.strided_map(sites, [7], 1, [3], [1], [1])
    assert out_sites[:, 1].tolist() == list(range(7))
    assert myop.sparse_conv(features, weight, *kernel_map)[:, 0].tolist() == [100, 210, 21, 2, 300, 30, 3]


def test_a_repeated_site(device, weight):
    features = column([1, 2, 4], device).requires_grad_()
    out = submanifold(features, weight, line([1, 1, 2], device), [7])
    assert out[:, 0].tolist() == [410, 420, 41]
    assert torch.autograd.grad(out.sum(), features)[0][:, 0].tolist() == [11, 10, 210]


@pytest.mark.parametrize("positions", [[], [4]])
def test_no_output_sites(device, positions):
    out_sites, *kernel_map = myop.strided_map(line(positions, device), [5], 1, [2], [2])
    leaves = as_leaves(torch.ones(size, device=device) for size in [(len(positions), 3), (2, 2, 3), (2,)])
    out = myop.sparse_conv(*leaves[:2], *kernel_map, leaves[2])
    pooled = myop.sparse_pool(leaves[0], kernel_map[0], "max")
    assert (out_sites.shape, out.shape, pooled.shape) == ((0, 2), (0, 2), (0, 3))
    assert not any(grad.any() for grad in torch.autograd.grad(out.sum() + pooled.sum(), leaves))


@pytest.mark.parametrize(
    "sites",
    [[(0, 1, 1, 3), (0, 1, 2, 0)], [(0, 1, 3, 3), (0, 2, 0, 0)], [(0, 3, 3, 3), (1, 0, 0, 0)]],
    ids=["row", "plane", "batch"],
)
def test_neighbours_in_memory_are_not_neighbours(device, sites):
    ones = torch.ones(2, 1, device=device), torch.ones(1, 3, 3, 3, 1, device=device)
    assert submanifold(*ones, torch.tensor(sites, device=device), [4] * 3, 2).tolist() == [[1], [1]]


@pytest.mark.parametrize(
    ("side", "kernel", "sites", "expected"),
    [
        (2048, 3, [(0, 5, 5), (1024, 5, 5), (1024, 5, 6)], [1, 6, 6]),
        (4, 5, [(0, 0, 0), (2, 2, 2), (3, 3, 3)], [3, 7, 6]),
    ],
    ids=["keys past 32 bits", "taps past 32"],
)
def test_large_grids_and_kernels(device, side, kernel, sites, expected):
    indices = functional.pad(torch.tensor(sites, device=device), (1, 0))
    ones = torch.ones(1, kernel, kernel, kernel, 1, device=device)
    assert submanifold(column([1, 2, 4], device), ones, indices, [side] * 3)[:, 0].tolist() == expected


def test_keys_that_fill_63_bits(device):
    """A slot of the hash table then holds only their low bits, in which these clusters agree."""
    shape = [2**20, 2**21, 2**20]
    sites = random_sites(2000, side=6)
    sites[:, 1] += torch.randint(4, (2000,)) << 18
    for name, window in [
        ("submanifold_map", {"kernel_size": [3]}),
        ("strided_map", STRIDED),
        ("strided_map", STRIDED | {"stride": [1]}),
    ]:
        ours, expected = (
            getattr(module, name)(sites.to(device), shape, 2, **window) for module in (myop, reference)
        )
        assert_equal(ours[:-1], expected[:-1])


def test_float16_is_summed_in_float32(device):
    sites = distinct_sites(27, [3, 3, 3], 1).to(device)
    centre = (sites[:, 1:] == 1).all(1)
    features = torch.where(centre, 2048, 1).half()[:, None]
    assert submanifold(features, features.new_ones(1, 3, 3, 3, 1), sites, [3] * 3)[centre].item() == 2074


def test_an_inverse_layer_restores_the_order(device, weight):
    _, *kernel_map = myop.strided_map(line([4, 1, 2], device), [6], 1, [3], [2], [1])
    coarse = myop.sparse_conv(column([3, 1, 2], device), torch.ones_like(weight), *kernel_map)
    assert myop.sparse_conv(coarse, weight, *kernel_map, inverse=True)[:, 0].tolist() == [30, 103, 30]


def test_a_kernel_of_one(device):
    weight = torch.tensor([[1.0, 2], [3, 4]], device=device)[:, None]
    assert submanifold(column([1, 10], device).T, weight, line([0], device), [1]).tolist() == [[21, 43]]


def test_a_maximum_may_be_negative(device):
    neighbors = myop.strided_map(line([0, 1, 2], device), [4], 1, [2], [2])[1]
    assert_close(myop.sparse_pool(column([-3, -1, -2], device), neighbors, "max"), torch.tensor([[-1], [-2]]))


@pytest.mark.parametrize("count", [2049, 300_000])
def test_maps_of_many_sites(device, count):
    sites = random_sites(count if device.type == "cuda" else count // 10).to(device)
    for name, window in [("submanifold_map", {"kernel_size": [3]}), ("strided_map", STRIDED)]:
        ours, expected = (getattr(module, name)(sites, [70] * 3, 2, **window) for module in (myop, reference))
        assert_equal(ours[:-1], expected[:-1])
    neighbors, reverse, plan = ours[1:]
    features, weight = (
        torch.randint(-1, 2, size, device=device).float() for size in [(len(sites), 8), (8, 3, 3, 3, 8)]
    )
    results = [
        derivatives(
            lambda x, w, module=module: module.sparse_conv(x, w, neighbors, reverse, plan),
            [features, weight],
            1,
        )
        for module in (myop, reference)
    ]
    assert_equal(*results)
