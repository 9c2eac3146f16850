"""Sampling, searching and gathering in point clouds."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import myop
from bench.timing import peak_bytes
from helpers import FLOATS, NEEDS_CUDA, assert_close, assert_matches_float64, deterministic, dtype_name
from myop import reference
from points.clouds import CLOUDS, for_clouds, for_reals, on_a_line
from points.rows import lattice

pytestmark = pytest.mark.kernel


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_samples_match(points, count, lengths=None):
    """The reference rounds as the kernels do, so in the same type nothing may differ."""
    # Its thousands of launches would take minutes under compute-sanitizer.
    expected = reference.farthest_point_sample(
        points.cpu(), count, lengths if lengths is None else lengths.cpu()
    )
    assert_equal(myop.farthest_point_sample(points, count, lengths).cpu(), expected)


def assert_searches_match(points, queries, k, radius, lengths=None):
    assert_equal(myop.knn(points, queries, k, lengths), reference.knn(points, queries, k, lengths))
    assert_equal(
        myop.ball_query(points, queries, radius, k, lengths),
        reference.ball_query(points, queries, radius, k, lengths),
    )


def test_sampling_by_hand(device):
    assert myop.farthest_point_sample(on_a_line([1, -1, 0.01, 0.9], device), 3).tolist() == [[0, 1, 2]]
    assert myop.farthest_point_sample(on_a_line([1, 1, 2, 2], device), 5).tolist() == [[0, 2, 1, 3, -1]]
    assert myop.farthest_point_sample(on_a_line([math.nan, 1, math.inf, 3], device), 3).tolist() == [
        [1, 3, -1]
    ]


def test_searching_by_hand(device):
    points, query = on_a_line(range(200), device), on_a_line([-1], device)
    dist2, index = myop.knn(points, query, 128)
    assert index.flatten().tolist() == list(range(128))
    assert dist2.flatten().tolist() == [(i + 1) ** 2 for i in range(128)]
    assert myop.ball_query(points, query, 3.0, 4).flatten().tolist() == [0, 1, -1, -1]
    assert myop.ball_query(points, query, math.inf, 2).flatten().tolist() == [0, 1]
    assert myop.ball_query(points, points, 0.0, 1).unique().tolist() == [-1]
    dist2, index = myop.knn(points, on_a_line([math.inf, math.nan], device), 2)
    assert (dist2.unique().tolist(), index.unique().tolist()) == ([math.inf], [-1])


def test_gathering_by_hand(device):
    features = torch.tensor([[[10.0], [20.0]]], device=device, requires_grad=True)
    index = torch.tensor([[[1, -1]]], device=device)
    grouped = myop.group_points(features, index)
    assert grouped.flatten().tolist() == [20, 0]
    assert torch.autograd.grad(grouped.sum(), features)[0].flatten().tolist() == [0, 1]

    weights = torch.tensor([[[0.5, math.nan]]], device=device, requires_grad=True)
    blended = myop.interpolate_points(features, index, weights)
    assert blended.item() == 10
    assert [grad.flatten().tolist() for grad in torch.autograd.grad(blended, (features, weights))] == [
        [0, 0.5],
        [20, 0],
    ]


# On a GPU, each of these sizes is kept in another way.
@for_clouds
@for_reals
@pytest.mark.parametrize("size", [33, 700, 1500, 4000, 9000, 40_000, 70_001, 140_000])
def test_sampling_is_exact(device, kind, dtype, size):
    lengths = torch.tensor([size, size // 3], device=device)
    assert_samples_match(CLOUDS[kind](2, size).to(device, dtype), 60 if size > 10_000 else 200, lengths)


@for_clouds
@pytest.mark.parametrize("size", [900, 4200])
def test_sampling_until_the_points_run_out(device, kind, size):
    assert_samples_match(CLOUDS[kind](1, size).to(device, torch.float32), size + 40)


@for_clouds
@for_reals
@pytest.mark.parametrize(
    ("size", "k"),
    [
        (70, 100),
        (1500, 1),
        (1500, 4),
        (1500, 33),
        (2500, 3),
        (9000, 16),
        (40_000, 130),
        (9000, 700),
        (1100, 1200),
    ],
)
def test_searches_are_exact(device, kind, dtype, size, k):
    points = CLOUDS[kind](2, size).to(device, dtype)
    queries = torch.cat([points[:, :20], CLOUDS[kind](2, 17).to(points)], 1)
    assert_searches_match(points, queries, k, 0.5, torch.tensor([size, size // 3], device=device))


@for_clouds
@for_reals
@pytest.mark.parametrize(("size", "k"), [(800, 1), (9001, 7), (30_011, 32), (12_000, 40)])
def test_a_few_queries_share_a_cloud_in_slices(device, kind, dtype, size, k):
    """The shorter clouds end inside a slice, and before the first."""
    points = CLOUDS[kind](3, size).to(device, dtype)
    lengths = torch.tensor([size, size // 3, 0], device=device)
    assert_searches_match(points, points[:, [0, size // 4, -1]], k, 0.5, lengths)


@for_clouds
@for_reals
@pytest.mark.parametrize("k", [2, 40, 70])
def test_many_queries_get_the_answers_of_a_few(device, kind, dtype, k):
    """The tree's shape, and whether there is one, depend on the number of queries."""
    points = CLOUDS[kind](3, 5000).to(device, dtype)
    lengths = torch.tensor([5000, 4999, 1667], device=device)
    few = slice(None, None, 97)
    assert_equal(
        myop.knn(points, points, k, lengths)[1][:, few], reference.knn(points, points[:, few], k, lengths)[1]
    )
    assert_equal(
        myop.ball_query(points, points, 0.3, k, lengths)[:, few],
        reference.ball_query(points, points[:, few], 0.3, k, lengths),
    )


@NEEDS_CUDA
def test_a_few_large_balls_are_scanned_for_without_a_tree():
    """A search of the tree would take k / 32 passes, one after another."""
    points, queries = torch.rand(1, 1_000_000, 3, device="cuda"), torch.rand(1, 32, 3, device="cuda")
    assert_equal(
        myop.ball_query(points, queries, 0.07, 1024), reference.ball_query(points, queries, 0.07, 1024)
    )
    assert peak_bytes(lambda: myop.ball_query(points, queries, 0.07, 1024), points.device) < points.nbytes / 4


@for_clouds
@for_reals
@pytest.mark.parametrize(("size", "k"), [(2, 3), (37, 1), (37, 2), (1100, 4)])
def test_many_queries_among_few_points(device, kind, dtype, size, k):
    points, queries = (CLOUDS[kind](2, count).to(device, dtype) for count in (size, 4100))
    lengths = torch.tensor([size, size // 3], device=device)
    few = slice(-99, None)
    found = [result[:, few] for result in myop.knn(points, queries, k, lengths)]
    assert_equal(found, reference.knn(points, queries[:, few], k, lengths))


@given(
    batch=st.integers(0, 3),
    size=st.integers(0, 300),
    queries=st.integers(0, 70),
    k=st.integers(0, 70),
    seed=st.integers(0, 99),
)
def test_any_small_sizes(device, batch, size, queries, k, seed):
    torch.manual_seed(seed)
    points = lattice(batch, size, reach=1 + seed % 7).to(device, torch.float32)
    lengths = torch.randint(size + 1, (batch,), device=device)
    assert_samples_match(points, k, lengths)
    assert_searches_match(points, lattice(batch, queries, reach=4).to(points), k, 0.375, lengths)


@given(sizes=st.tuples(*(st.integers(0, most) for most in (2, 9, 70, 6, 9))), ordered=st.booleans())
def test_gathering_at_any_small_sizes(device, sizes, ordered):
    batch, size, channels, rows, taps = sizes
    torch.manual_seed(0)
    features = torch.randn(batch, size, channels, device=device)
    index = torch.randint(-1, size, (batch, rows, taps), device=device)
    with deterministic(ordered):
        assert_matches_float64(myop.group_points, reference.group_points, [features, index], 1)
        inputs = [features, index, torch.randn(index.shape, device=device)]
        assert_matches_float64(myop.interpolate_points, reference.interpolate_points, inputs, 1)


@pytest.mark.parametrize("dtype", FLOATS, ids=dtype_name)
@pytest.mark.parametrize("channels", [1, 5, 16, 19, 127, 129, 150, 257])
def test_gathering_enough_for_several_threads(device, dtype, channels):
    features = torch.randn(3, 3001, channels, device=device).to(dtype)
    index = torch.randint(-1, 3001, (3, 1 + 20_000 // channels, 3), device=device)
    assert_matches_float64(myop.group_points, reference.group_points, [features, index], 1)
    inputs = [features, index, torch.randn(index.shape, device=device).to(dtype)]
    assert_matches_float64(myop.interpolate_points, reference.interpolate_points, inputs, 1)


def test_flushing_subnormal_numbers_changes_no_neighbour():
    points = lattice(1, 200, reach=2).float()
    expected = myop.knn(points, points, 4)
    torch.set_flush_denormal(True)
    try:
        assert_equal(myop.knn(points, points, 4), expected)
    finally:
        torch.set_flush_denormal(False)


def test_a_missing_neighbour_passes_no_gradient(device):
    points = on_a_line([1, math.nan], device).requires_grad_()
    queries = on_a_line([4, math.inf], device).requires_grad_()
    dist2, _ = myop.knn(points, queries, 3)
    to_points, to_queries = torch.autograd.grad(dist2, (points, queries), torch.ones_like(dist2))
    assert_close(to_points, on_a_line([-6, 0], device))
    assert_close(to_queries, on_a_line([6, 0], device))


def test_a_count_that_follows_the_size_is_compiled_once():
    torch.compiler.reset()
    sample = torch.compile(
        lambda points: myop.farthest_point_sample(points, points.shape[1] // 4),
        fullgraph=True,
        dynamic=True,
        backend="aot_eager",
    )
    sample(torch.rand(2, 40, 3))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert sample(torch.rand(2, 100, 3)).shape == (2, 25)


def _indices_on_a_sweep(points):
    picks = myop.farthest_point_sample(points, points.shape[1])
    return [
        picks,
        *myop.knn(points, points, 16),
        myop.knn(points, points, 3)[1],
        myop.ball_query(points, points, 0.5, 32),
    ]


@pytest.fixture(scope="module")
def sweep(data_folder):
    points = np.fromfile(data_folder / "data" / "nuscenes_sweep.bin", np.float32).reshape(1, -1, 5)
    return torch.from_numpy(points)[..., :3]


def test_a_real_sweep_with_repeated_points(device, sweep):
    assert len(sweep[0].unique(dim=0)) < sweep.shape[1]
    points = sweep.to(device)
    assert_samples_match(points, 500)
    assert_searches_match(points, points[:, ::173], 40, 0.5)


@NEEDS_CUDA
def test_cpu_and_cuda_agree_on_a_real_sweep(sweep):
    assert_equal([found.cpu() for found in _indices_on_a_sweep(sweep.cuda())], _indices_on_a_sweep(sweep))
