"""What is special to voxelize and the segments."""

import contextlib
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import myop
from helpers import assert_close, assert_equal, assert_matches_float64, deterministic
from myop import reference

pytestmark = pytest.mark.kernel


def cells_along_x(device, xs, size, low, high, max_voxels=None):
    points = torch.nn.functional.pad(torch.tensor(xs, device=device)[:, None], (0, 2))
    indices, point_voxel, _, _ = myop.voxelize(
        points, [size, 1, 1], [low, 0, 0, high, 1, 1], None, max_voxels
    )
    return [None if voxel < 0 else indices[voxel, 3].item() for voxel in point_voxel.tolist()]


def test_points_off_the_grid_are_dropped(device):
    assert cells_along_x(device, [0, 1, 4, -0.25, 3.999, math.nan, 1e30], 1, 0, 4) == [
        0,
        1,
        None,
        None,
        3,
        None,
        None,
    ]


def test_cells_come_from_a_true_division_in_float32(device):
    assert cells_along_x(device, [0.35, 0.65], 0.05, 0, 1) == [7, 12]
    assert cells_along_x(device, [39.999996], 0.05, -40, 40) == [None]
    assert cells_along_x(device, [69.1, 69.13], 0.16, 0, 69.12) == [431, None]


def test_a_kept_voxel_keeps_its_later_points(device):
    assert cells_along_x(device, [3.5, 0.5, 1.5, 3.25, 0.25], 1, 0, 4, max_voxels=2) == [3, 0, None, 3, 0]


def test_float64_keeps_its_precision(device):
    points = torch.tensor([[5_428_000.05, 0, 0], [5_428_000.15, 0, 0]], dtype=torch.float64, device=device)
    assert myop.voxelize(points, [0.1, 1, 1], [5_428_000, 0, 0, 5_428_001, 1, 1])[0][:, 3].tolist() == [0, 1]


@given(
    sizes=st.lists(st.sampled_from([0, 1, 2, 40, 3000]), max_size=4),
    size=st.sampled_from([1e-5, 0.07, 0.9, 5.0]),
    cap=st.sampled_from([None, 0, 1, 30]),
)
def test_any_batch_equals_the_reference(device, sizes, size, cap):
    """The smallest voxels give keys too long for a slot of the hash table."""
    points = torch.randn(sum(sizes) // 2 + 1, 5, generator=torch.Generator().manual_seed(0)).repeat(2, 1)[
        : sum(sizes)
    ]
    offsets = torch.tensor([0, *sizes]).cumsum(0)
    grid = [size, size, 1.5 * size], [-2.0] * 3 + [3.0] * 3
    found = myop.voxelize(points.to(device), *grid, offsets.to(device), cap)
    assert_equal([t.cpu() for t in found], reference.voxelize(points, *grid, offsets, cap))


@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "min"])
@pytest.mark.parametrize("channels", [1, 12])
@pytest.mark.parametrize("mode", [contextlib.nullcontext, deterministic], ids=["fast", "deterministic"])
def test_segments_of_every_length_with_ties(device, reduce, channels, mode):
    offsets = torch.tensor([0, 0, 1, 31, 32, 33, 64, 0, 1024, 1000, 5000, 2048, 3, 0]).cumsum(0)
    values = torch.randint(-9, 9, (int(offsets[-1]), channels)).double()
    for order in (None, torch.randint(len(values) // 2, (len(values),))):
        tensors = [t.to(device) for t in (values, offsets, order) if t is not None]
        functions = (
            lambda v, o, *order, module=module: module.segment_reduce(v, o, reduce, *order)
            for module in (myop, reference)
        )
        with mode():
            assert_matches_float64(*functions, tensors, order=1)


@pytest.mark.parametrize("reduce", ["mean", "max", "pad"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["float32", "float16"])
@pytest.mark.parametrize("order", ["none", "shuffled", "repeated"])
def test_gradients_of_many_wide_rows(device, reduce, dtype, order):
    rows = 20_000
    offsets = torch.cat(
        [torch.tensor([0, 0]), torch.randint(rows // 2, rows, (3000,)).sort().values, torch.tensor([rows])]
    )
    orders = {
        "none": [],
        "shuffled": [torch.randperm(rows + 50)[:rows]],
        "repeated": [torch.randint(rows + 50, (rows,))],
    }
    values = torch.randint(-9, 9, (rows + 50 * (order != "none"), 64)).to(dtype)
    name, option = ("segment_pad", 4) if reduce == "pad" else ("segment_reduce", reduce)
    functions = (
        lambda v, o, *order, module=module: getattr(module, name)(v, o, option, *order)
        for module in (myop, reference)
    )
    assert_matches_float64(*functions, [t.to(device) for t in (values, offsets, *orders[order])], order=1)


def test_a_long_sum_stays_accurate(device):
    values = torch.full((2_000_000, 1), 0.1, device=device)
    assert_close(
        myop.segment_reduce(values, torch.tensor([0, len(values)], device=device), "mean"),
        values[:1],
        precision=torch.float16,
    )


@pytest.mark.parametrize("reduce", ["max", "min"])
def test_extremes_keep_a_nan_and_an_infinity(device, reduce):
    values = torch.tensor([1, math.nan, 2, -math.inf, math.inf], device=device)[:, None]
    found = myop.segment_reduce(values, torch.tensor([0, 3, 4, 5], device=device), reduce)
    assert_close(found[:, 0], torch.tensor([math.nan, -math.inf, math.inf]))
