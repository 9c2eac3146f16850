"""Tensors of more than 2^31 elements. Quick on a GPU; on the CPU they are left to `make test-all`."""

import os

import pytest
import torch

import myop
from bench.timing import peak_bytes
from boxes.rows import random_boxes
from helpers import NEEDS_CUDA, assert_equal, deterministic
from myop import reference

pytestmark = pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=NEEDS_CUDA)]
)


@pytest.fixture(autouse=True)
def _enough_memory(device):
    if device == "cuda":
        torch.cuda.empty_cache()
        available = torch.cuda.mem_get_info()[0]
    else:
        available = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if available < (40 if device == "cuda" else 22) << 30:
        pytest.skip("needs 22 GiB of memory, or 40 on a GPU")


def test_pointwise(device):
    x = torch.zeros(2**21 + 1, 1024, dtype=torch.int8, device=device)
    x[-1, -2:] = torch.tensor([-3, 3])
    factors = torch.arange(1024, device=device).to(torch.int8)
    assert myop.myrelu(x)[-1, -2:].tolist() == [0, 3]
    assert myop.mymul(x, x)[-1, -2:].tolist() == [9, 9]
    assert myop.mymul(x, factors)[-1, -2:].tolist() == [6, -3]


@pytest.mark.parametrize("channels", [3, 64])
def test_trilinear(device, channels):
    count = 2**28 // channels + 100
    feats = torch.zeros(count, 8, channels, dtype=torch.float16, device=device)
    points = torch.zeros(count, 3, dtype=torch.float16, device=device)
    tail = [feats[-50:].normal_().clone(), points[-50:].uniform_(-1, 1).clone()]
    out = myop.trilinear(feats.requires_grad_(), points.requires_grad_())
    found = [out, *torch.autograd.grad(out.sum(), (feats, points))]

    small = myop.trilinear_interpolation(*(t.requires_grad_() for t in tail))
    for large, expected in zip(found, [small, *torch.autograd.grad(small.sum(), tail)], strict=True):
        assert torch.equal(large[-50:], expected)


@pytest.mark.parametrize("length", [0, 5])
def test_window_attention(device, length):
    count = 2**21 + 64
    packed = torch.zeros(count, 16, 64, dtype=torch.float16, device=device)
    tail = packed[-64:].normal_().clone()
    table = torch.randn(length, 3, 16, 64, device=device) if length else None
    found = []
    for rows in (packed, tail):
        bins = torch.arange(len(rows), device=device)[:, None].expand(-1, 3) % 2
        offsets = torch.arange(0, len(rows) + 1, 2, device=device)
        values = rows.detach().requires_grad_()
        out = myop.window_attention(rows, rows, values, offsets, None, bins, table, table, table)
        found.append((out[-64:].clone(), torch.autograd.grad(out, values, rows)[0][-64:].clone()))
    torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_more_than_2_31_columns_in_bounded_memory(device, dtype):
    input = torch.ones(1, 256, 1024, 1024, dtype=dtype, device=device)
    depth, weight = torch.ones(1, 1, 1024, 1024, device=device), input.new_ones(1, 256, 3, 3)
    results = [torch.mm(weight[0, 0], weight[0, 0])]  # so that cuBLAS has its own workspace
    peak = peak_bytes(lambda: results.append(myop.depthconv(input, depth, weight, padding=1)), input.device)
    assert results[1][0, 0, 1:-1, 1:-1].eq(2304).all()
    assert results[1][0, 0, 0, :2].tolist() == [1024, 1536]
    assert peak < 270 << 20


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("kind", ["dense", "depthwise", "pooling"])
def test_depth_operators(device, kind, memory_format):
    """One image, of which only the last corner is not zero."""
    whole = torch.empty(
        1, 64, 5800, 5800, dtype=torch.bfloat16, device=device, memory_format=memory_format
    ).zero_()
    corner = whole[..., -20:, -20:]
    corner[..., 4:, 4:].normal_()
    depth = torch.rand(1, 1, 5800, 5800, device=device)
    groups = 64 if kind == "depthwise" else 1
    weight = torch.randn(64, 64 // groups, 3, 3, dtype=torch.bfloat16, device=device) / 16
    found = []
    for images in [(whole, depth), (corner.clone(), depth[..., -20:, -20:])]:
        leaves = [tensor.detach().requires_grad_() for tensor in (*images, weight)]
        if kind == "pooling":
            out = myop.depth_avg_pool(*leaves[:2], 3, 1, 1)
        else:
            out = myop.depthconv(*leaves, padding=1, groups=groups)
        results = [out, *torch.autograd.grad(out, leaves, out.detach(), materialize_grads=True)]
        found.append([result.detach()[..., -20:, -20:].float() for result in results])
        del out, results
    for large, small in zip(*found, strict=True):
        assert (large - small).norm() <= 4e-3 * small.norm()


def test_a_batch_whose_last_rows_no_window_reads(device):
    input = torch.empty(
        1380, 256, 56, 56, dtype=torch.bfloat16, device=device, memory_format=torch.channels_last
    ).fill_(1)
    out = myop.depthconv(input, input[:, :1], input.new_ones(16, 256, 1, 1), stride=2)
    assert out.eq(256).all()


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_deform_conv2d(device, memory_format):
    """One image with few windows, of which only the last corner is not zero."""
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    whole = torch.empty(1, 64, 5800, 5800, dtype=dtype, device=device, memory_format=memory_format).zero_()
    corner = whole[..., -80:, -80:]
    corner[..., 10:, 10:].normal_()
    offset = torch.rand(1, 36, 290, 290, device=device)
    weight = torch.randn(8, 64, 3, 3, dtype=dtype, device=device)
    found = []
    for inputs in [(whole, offset, weight), (corner.clone(), offset[..., -4:, -4:], weight)]:
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        out = myop.deform_conv2d(*leaves, stride=20)
        grad_input, grad_offset, grad_weight = torch.autograd.grad(out, leaves, out.detach())
        found.append([t[..., -4:, -4:].float() for t in (out, grad_offset, grad_weight)])
        found[-1].append(grad_input[..., -80:, -80:].to(torch.float32, copy=True))
        del grad_input
    for large, small in zip(*found, strict=True):
        assert (large - small).norm() <= 4e-3 * small.norm()


def test_deform_attention(device):
    value = torch.zeros(1, 2**21 + 12, 8, 128, device=device)
    tail = value[:, -12:].normal_().clone()
    shapes = torch.tensor([[2048, 1024], [3, 4]], device=device)
    locations, weights = torch.rand(1, 5, 8, 2, 2, 2, device=device), torch.rand(1, 5, 8, 2, 2, device=device)
    out = myop.deform_attention(value.requires_grad_(), shapes, locations, weights)
    expected = reference.deform_attention(
        tail.requires_grad_(), shapes[1:], locations[:, :, :, 1:], weights[:, :, :, 1:]
    )
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(
        torch.autograd.grad(out.sum(), value)[0][:, -12:], torch.autograd.grad(expected.sum(), tail)[0]
    )


def test_steps_on_pairs(device):
    rows = torch.zeros(2**21 + 1, 16, 64, dtype=torch.float16, device=device)
    rows[-1] = 0.5
    last = torch.tensor([2**21], dtype=torch.int32, device=device)
    weights = myop.attention_step1(rows, rows, last, last)
    assert weights.eq(16).all()
    offsets = (torch.arange(len(rows) + 1, device=device) == len(rows)).int()
    assert myop.attention_step2(weights, rows, offsets, last)[-1].eq(8).all()

    table, entries = rows.new_ones(1, 3, 16, 64), last.new_zeros(1, 3)
    assert myop.dot_prod_with_idx(rows, rows, last, last, table, table, entries).eq(192).all()
    assert myop.dot_prod_with_idx_all(rows, rows, last, last, table, table, entries).eq(208).all()
    assert (
        myop.attention_step2_with_rel_pos_value(weights, rows, offsets, last, table, entries)[-1].eq(56).all()
    )


def test_grid(device):
    grid = torch.zeros(1291, 1291, 1291, 1, dtype=torch.float16, device=device)
    grid[-1, -1, -1] = 7
    point = torch.ones(1, 3, device=device, requires_grad=True)
    out = myop.trilinear_grid(grid.requires_grad_(), point)
    assert out.item() == 7
    to_grid, to_point = torch.autograd.grad(out, (grid, point))
    assert to_grid[-1, -1, -1] == 1
    assert to_point.tolist() == [[-7 * 645] * 3]


def test_deterministic_grid_gradient(device):
    grid = torch.zeros(2, 2, 2, 1, device=device, requires_grad=True)
    points = torch.full((2**28 + 8, 3), 9, dtype=torch.float16, device=device)
    points[:: 2**20] = 0
    with deterministic():
        myop.trilinear_grid(grid, points).sum().backward()
    assert grid.grad.eq(257 / 8).all()


def test_grid_result(device):
    grid = torch.randn(2, 2, 2, 1024, dtype=torch.float16, device=device, requires_grad=True)
    points = torch.full((2**21 + 50, 3), 9.0, device=device)
    tail = points[-50:].uniform_(-1, 1).clone().requires_grad_()
    found = []
    for at in (points.requires_grad_(), tail):
        out = myop.trilinear_grid(grid, at)
        to_grid, to_points = torch.autograd.grad(out, (grid, at), out.detach())
        found.append((out[-50:].clone(), to_grid, to_points[-50:]))
    torch.testing.assert_close(*found, rtol=2e-3, atol=1e-3)


def test_hash_grid_of_many_points(device):
    table = torch.randn(8, 512, dtype=torch.float16, device=device).repeat(2, 1).requires_grad_()
    points = torch.full((2**21 + 50, 3), torch.nan, device=device)
    tail = points[-50:].uniform_().clone().requires_grad_()
    found = []
    for at in (points.requires_grad_(), tail):
        out = myop.hash_encode(table, at, 2, 3, 5, 2.0)
        to_table, to_points = torch.autograd.grad(out, (table, at), out.detach())
        found.append((out[-50:].clone(), to_table, to_points[-50:]))
    torch.testing.assert_close(*found, rtol=2e-3, atol=1e-3)


def test_large_hash_table(device):
    table = torch.zeros(2 * 2**29, 3, dtype=torch.bfloat16, device=device)
    table[2**29 :] = 1
    out = myop.hash_encode(table, torch.rand(100, 3, device=device), 2, 29, 1000, 2.0)
    assert out.unique(dim=0).tolist() == [[0, 0, 0, 1, 1, 1]]


@pytest.mark.parametrize("channels", [4, 32])
def test_volume_render(device, channels):
    if device == "cpu" and channels == 4:
        pytest.skip("needs more memory, and takes the same path as wide colours")
    count = 2**31 // channels + 1024
    sigmas = torch.zeros(count, device=device)
    colors = torch.zeros(count, channels, device=device)
    ends = torch.ones(count, device=device)
    starts = torch.zeros_like(ends)
    found = []
    for part in (slice(None), slice(-512, None)):
        sigmas[-512:] = 0.01
        colors[-512:] = torch.linspace(0, 1, 512 * channels).view(512, -1)
        leaves = [sigmas[part].requires_grad_(), colors[part].requires_grad_()]
        offsets = torch.arange(0, len(leaves[0]) + 1, 512, device=device)
        color = myop.volume_render(*leaves, starts[part], ends[part], offsets)[0]
        grads = torch.autograd.grad(color.sum(), leaves)
        found.append([color[-1].clone(), *(grad[-512:].clone() for grad in grads)])
        del grads
    torch.testing.assert_close(*found)


@pytest.mark.parametrize(
    ("width", "function"),
    [
        (64, lambda x: myop.spherical_harmonics(x[:, :3], 8)),
        (128, lambda x: myop.bilinear_grid(x.new_ones(2, 2, 128), x[:, :2] + 0.7)),
        (128, lambda x: myop.fused_mlp(x, [torch.eye(128, 4).to(x)], output_activation="tanh")),
    ],
    ids=["spherical_harmonics", "bilinear_grid", "fused_mlp"],
)
def test_a_long_result_of_short_rows(device, width, function):
    whole = torch.zeros(2**31 // width + 70, 4, dtype=torch.float16, device=device)
    found = []
    for rows in (whole, whole[-70:].uniform_(-0.5, 0.5).clone()):
        out = function(rows.requires_grad_())
        found.append((out[-70:].detach().clone(), torch.autograd.grad(out, rows, out.detach())[0][-70:]))
    torch.testing.assert_close(*found)


def test_accumulate_rays(device):
    count = 2**26 + 512
    weights, values = torch.zeros(count, device=device), torch.zeros(count, 32, device=device)
    weights[-512:], values[-512:] = 0.5, 3
    out = myop.accumulate_rays(
        weights.requires_grad_(), values, torch.arange(0, count + 1, 512, device=device)
    )
    assert out[-2:, -1].tolist() == [0, 768]
    assert torch.autograd.grad(out.sum(), weights)[0][-513:-511].tolist() == [0, 96]


def test_march_rays(device):
    if device == "cpu":
        pytest.skip("needs 33 GiB of memory")
    origins = torch.tensor([0, 0.5, 0.5], device=device).expand(2049, 3)
    directions = torch.tensor([1.0, 0, 0], device=device).expand(2049, 3)
    full = torch.ones(1, 1, 1, dtype=torch.bool, device=device)
    box = torch.tensor([0.0, 0, 0, 1, 1, 1], device=device)
    t_starts, t_ends, ray_ids, offsets = myop.march_rays(origins, directions, full, box, 2**-20)
    assert offsets[-1] == 2**31 + 2**20
    assert (t_starts[2**31], t_ends[-1], ray_ids[-1]) == (0, 1, 2048)


@pytest.mark.parametrize("channels", [63, 64])
def test_gathering_points(device, channels):
    count = 2**31 // channels + 100
    features = torch.zeros(1, count, channels, dtype=torch.float16, device=device)
    tail = features[:, -3:].normal_().clone()
    index = torch.full((1, count, 1), -1, dtype=torch.int32, device=device)
    index[0, -3:, 0] = torch.arange(count - 3, count)
    assert torch.equal(myop.group_points(features, index)[:, -3:, 0], tail)

    weights = torch.ones(1, count, 1, device=device, requires_grad=True)
    out = myop.interpolate_points(features.requires_grad_(device == "cuda"), index, weights)
    out.backward(features.detach())
    assert torch.equal(out[:, -3:], tail)
    torch.testing.assert_close(weights.grad[:, -3:, 0], tail.float().square().sum(2))
    assert device == "cpu" or torch.equal(features.grad[:, -3:], tail)


def test_searches_with_long_results(device):
    points = torch.rand(1, 40, 3, device=device)
    queries = torch.rand(1, 2**16 + 3, 3, device=device)
    expected = myop.ball_query(points, queries[:, -3:], 0.5, 2**15)
    assert torch.equal(myop.ball_query(points, queries, 0.5, 2**15)[:, -3:], expected)
    if device == "cuda":
        for large, small in zip(
            myop.knn(points, queries, 2**15), myop.knn(points, queries[:, -3:], 2**15), strict=True
        ):
            assert torch.equal(large[:, -3:], small)


def test_a_large_table_of_voxels(device):
    table = torch.full((2, 1025, 1024, 1024), -1, dtype=torch.int32, device=device)
    table[-1, -1, -1, -2:] = torch.tensor([1, 0])
    points, cells = torch.zeros(2, 3, device=device), torch.tensor([[1, 1024, 1023, 1023]], device=device)
    assert myop.voxel_query(points, table, points[:1], cells, [1, 1, 1], 1.0, 3).tolist() == [[1, 0, -1]]


def test_roiaware_pooling(device):
    boxes = random_boxes(2**13 + 1, spread=30).to(device, torch.float32)
    points = boxes[:, :3] + 0.1
    features = torch.randn(len(points), 512, dtype=torch.float16, device=device, requires_grad=True)
    found = []
    for some in (boxes, boxes[-9:]):
        pooled = myop.roiaware_pool3d(points, features, some, [8, 8, 8])
        grad = torch.zeros_like(pooled)
        grad[-9:] = 1
        found.append([pooled[-9:].clone(), *torch.autograd.grad(pooled, features, grad)])
    assert found[1][1].any()
    assert_equal(*found)


def test_millions_of_points(device):
    points = torch.randn(1, 5_000_000, 3, device=device) * torch.randn(1, 5_000_000, 1, device=device).exp()
    assert torch.equal(myop.farthest_point_sample(points, 300), reference.farthest_point_sample(points, 300))
    cloud, queries = points[:, :1_000_000], points[:, -1_000_000:]
    few = slice(None, None, 50_000)
    assert torch.equal(myop.knn(cloud, queries, 8)[1][:, few], reference.knn(cloud, queries[:, few], 8)[1])
    assert torch.equal(
        myop.ball_query(cloud, queries, 0.1, 8)[:, few], reference.ball_query(cloud, queries[:, few], 0.1, 8)
    )


@pytest.mark.parametrize("iou", [myop.box_iou_bev, myop.box_iou3d], ids=["bev", "3d"])
def test_box_iou(device, iou):
    boxes = random_boxes(46_400, spread=100).to(device, torch.float32).requires_grad_()
    overlaps = iou(boxes.detach().flip(0), boxes)
    assert torch.equal(overlaps[-9:], iou(boxes[:9].flip(0), boxes))
    (grad,) = torch.autograd.grad(overlaps, boxes, overlaps.detach())
    del overlaps
    few = iou(boxes.detach(), boxes[:9])
    torch.testing.assert_close(grad[:9], torch.autograd.grad(few, boxes, few.detach())[0][:9])


def test_points_and_boxes(device):
    boxes = random_boxes(1, 46_400, spread=100).to(device, torch.float32)
    points = boxes[..., :3]
    assert torch.equal(
        myop.points_in_boxes(points, boxes)[:, -9:], myop.points_in_boxes(points, boxes[:, -9:])
    )
    points, features = points.half(), torch.randn(1, 46_400, 125, dtype=torch.float16, device=device)
    pooled = myop.roipool3d(points, features.requires_grad_(), boxes, 364)[0]
    small = myop.roipool3d(points, features, boxes[:, -9:], 364)[0]
    assert torch.equal(pooled[:, -9:], small)
    grads = [torch.zeros_like(pooled), torch.ones_like(small)]
    grads[0][:, -9:] = 1
    assert torch.equal(
        *(
            torch.autograd.grad(out, features, grad)[0]
            for out, grad in zip((pooled, small), grads, strict=True)
        )
    )


def test_sobel(device):
    image = torch.zeros(2**21 + 9, 1024, dtype=torch.float16, device=device)
    image[-4:].normal_()
    found = []
    for rows in (image.requires_grad_(), image[-9:].detach().requires_grad_()):
        out = myop.sobel(rows)
        found.append([out[-9:].clone(), torch.autograd.grad(out, rows, out.detach())[0][-9:].clone()])
    assert_equal(*found)
