"""More tensors beyond 2^31 elements: those that take more memory than test_large.py asks of a CPU."""

import pytest
import torch

import myop
from helpers import NEEDS_CUDA

pytestmark = NEEDS_CUDA
LIMIT = 2**31


@pytest.fixture(autouse=True)
def _on_a_large_gpu():
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 64 << 30:
        pytest.skip("needs 64 GiB on the GPU")
    with torch.device("cuda"):
        yield


def test_windows():
    xyz = torch.zeros(LIMIT // 3 + 9, 3)
    xyz[-2:] = torch.tensor([[2.5, 0.25, 0], [1.25, 0, 0.75]])
    assert myop.window_bins(xyz, [1.0] * 3, [0.25] * 3)[-2:].tolist() == [[2, 1, 0], [1, 0, 3]]
    order, offsets = myop.window_partition(xyz, None, [1.0] * 3)
    assert (order[-3:] - len(xyz)).tolist() == [-3, -1, -2]
    assert (len(xyz) - offsets[1:5]).tolist() == [2, 1, 0, 0]


def test_precompute_all():
    count = int(LIMIT**0.5) + 1
    row_starts, _, queries, keys = myop.precompute_all(torch.tensor([count, 2]))
    assert row_starts[-1] == count**2 + 4
    assert (queries[-5:] - count).tolist() == [-1, 0, 0, 1, 1]
    assert (keys[-5:] - count).tolist() == [-1, 0, 1, 0, 1]


def test_segment_softmax():
    scores = torch.zeros(LIMIT // 64 + 8, 64, dtype=torch.float16)
    scores[-8:].normal_()
    found = []
    for rows in (scores.requires_grad_(), scores[-8:].detach().requires_grad_()):
        out = myop.segment_softmax(rows, torch.arange(0, len(rows) + 1, 8))
        found.append([out[-8:].clone(), torch.autograd.grad(out, rows, rows.detach())[0][-8:].clone()])
    torch.testing.assert_close(*found)


def test_ray_aabb():
    origins, directions = torch.zeros(LIMIT // 3 + 9, 3), torch.ones(LIMIT // 3 + 9, 3)
    origins[-1] = -2
    t_near, t_far = myop.ray_aabb(origins, directions, torch.tensor([0.0, 0, 0, 1, 1, 1]))
    assert (t_near[-2:].tolist(), t_far[-2:].tolist()) == ([0, 2], [1, 3])


def test_distortion_loss():
    weights, t = torch.zeros(LIMIT + 512), torch.zeros(LIMIT + 512)
    weights[-512:].uniform_()
    t[-512:] = torch.arange(512)
    found = []
    for part in (slice(None), slice(-512, None)):
        leaf = weights[part].requires_grad_()
        loss = myop.distortion_loss(leaf, t[part], t[part], torch.arange(0, len(leaf) + 1, 512))
        found.append([loss[-1].clone(), torch.autograd.grad(loss.sum(), leaf)[0][-512:].clone()])
    torch.testing.assert_close(*found, rtol=1e-5, atol=0)


def test_a_batch_of_clouds():
    points = torch.zeros(LIMIT // (3 * 1024) + 2, 1024, 3)
    points[-1].uniform_()
    for search in (
        lambda clouds: myop.farthest_point_sample(clouds, 3),
        lambda clouds: myop.knn(clouds, clouds[:, :1], 3)[1],
        lambda clouds: myop.ball_query(clouds, clouds[:, :1], 0.3, 3),
    ):
        assert torch.equal(search(points)[-1:], search(points[-1:]))


def test_chamfer_distance():
    a, b = torch.zeros(LIMIT // (3 * 1024) + 2, 1024, 3), torch.zeros(LIMIT // (3 * 1024) + 2, 2, 3)
    a[-1].uniform_()
    torch.testing.assert_close(myop.chamfer_distance(a, b)[-2:], myop.chamfer_distance(a[-2:], b[-2:]))


def test_a_ragged_batch_of_clouds():
    points = torch.zeros(LIMIT // 3 + 2000, 3)
    tail = points[-1000:].uniform_()
    offsets = torch.tensor([0, len(points) - 1000, len(points)])
    picks = myop.farthest_point_sample(points, 3, None, offsets, torch.tensor([0, 0, 3]))
    assert torch.equal(picks - offsets[1], myop.farthest_point_sample(tail, 3))
    found = myop.knn(points, tail[:2], 3, None, offsets, torch.tensor([0, 0, 2]))[1]
    assert torch.equal(found - offsets[1], myop.knn(tail, tail[:2], 3)[1])


def test_first_box():
    points = torch.zeros(3, LIMIT // 9 + 9, 3)
    points[-1, -2:, 0] = torch.tensor([5.0, 9.0])
    boxes = torch.tensor([[0.0, 0, 0, 1, 1, 1, 0], [5, 0, 0, 1, 1, 1, 0]]).expand(3, -1, -1)
    assert myop.first_box(points, boxes)[-1, -3:].tolist() == [0, 1, -1]


@pytest.mark.parametrize(
    ("suppress", "box"),
    [(myop.nms, [0, 0, 1, 1]), (myop.nms_bev, [0, 0, 0, 1, 1, 1, 0]), (myop.nms3d, [0, 0, 0, 1, 1, 1, 0])],
    ids=["nms", "nms_bev", "nms3d"],
)
def test_suppression(suppress, box):
    boxes = torch.tensor(box, dtype=torch.float32).repeat(LIMIT // len(box) + 9, 1)
    boxes[-2:, 0] = -9
    assert suppress(boxes, torch.zeros(len(boxes)), 0.5).tolist() == [0, len(boxes) - 2]


def test_voxels_and_segments():
    points = torch.zeros(LIMIT // 512 + 9, 512)
    points[-2:, :3] = torch.tensor([[2.5, 0.25, 0], [1.25, 0, 0.75]])
    indices, _, order, offsets = myop.voxelize(points, [1.0] * 3, [0.0, 0, 0, 4, 4, 4])
    assert indices[:, 3].tolist() == [0, 2, 1]
    assert myop.segment_pad(points, offsets, 2, order)[1:, :, 0].tolist() == [[2.5, 0], [1.25, 0]]
    peaks = myop.segment_reduce(points.requires_grad_(), offsets, "max", order)
    assert peaks[:, 0].tolist() == [0, 2.5, 1.25]
    assert torch.autograd.grad(peaks.sum(), points)[0][-3:, -1].tolist() == [0, 1, 1]


@pytest.mark.parametrize(
    ("count", "taps", "channels"),
    [(LIMIT // 27 + 9, 27, 4), (LIMIT // 256 + 9, 3, 256)],
    ids=["table", "features"],
)
def test_sparse_layers(count, taps, channels):
    """The end of a long line equals that of a short one."""
    tail, weight = (
        torch.randint(-1, 2, size).half() for size in [(64, channels), (channels, taps, channels)]
    )
    found = []
    for length in (count // 2 * 2, 256):
        sites = torch.nn.functional.pad(torch.arange(length, dtype=torch.int32)[:, None], (1, 0))
        features = torch.nn.functional.pad(tail, (0, 0, length - 64, 0)).requires_grad_()
        neighbors, plan = myop.submanifold_map(sites, [length], 1, [taps])
        out = myop.sparse_conv(features, weight.requires_grad_(), neighbors, None, plan)
        grad_features, grad_weight = torch.autograd.grad(out, (features, weight), features.detach())
        results = [t[-40:].detach().clone() for t in (out, grad_features)] + [grad_weight]
        del neighbors, plan, out, grad_features
        window = [taps], [8], [taps // 2]
        shifted = sites + torch.tensor([0, -length % 8], dtype=torch.int32)
        coarse, *kernel_map = myop.strided_map(shifted, [length + -length % 8], 1, *window, training=False)
        padded = myop.padded_strided_map(
            shifted, [length + -length % 8], 1, len(coarse), *window, training=False
        )
        assert torch.equal(padded[2], kernel_map[1])
        del padded
        with torch.no_grad():
            pooled = myop.sparse_pool(features, kernel_map[0], "max")
            results += [
                pooled[-5:].clone(),
                myop.sparse_conv(pooled, weight, *kernel_map, inverse=True)[-40:].clone(),
            ]
        found.append(results)
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_alpha_weights():
    alphas = torch.zeros(2**31 + 512, device="cuda")
    alphas[-3:] = 0.5
    weights, transmittance = myop.alpha_weights(alphas, torch.arange(0, len(alphas) + 1, 512, device="cuda"))
    assert weights[-4:].tolist() == [0, 0.5, 0.25, 0.125]
    assert transmittance[-4:].tolist() == [1, 1, 0.5, 0.25]


def test_resample_rays():
    cdf = torch.tensor([0.0, 1], device="cuda").expand(2**21 + 1, 2)
    edges, samples = myop.resample_rays(1024 * cdf, cdf, 1024)
    assert edges[-1].tolist() == list(range(1025))
    assert samples[-1, -2:].tolist() == [1022.5, 1023.5]
