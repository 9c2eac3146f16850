"""window_partition and window_bins."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import myop
from myop import reference

pytestmark = pytest.mark.kernel


def assert_like_the_reference(xyz, batch, window_size, shift, device, origin=None):
    bin_size = [side / 24 for side in window_size]
    on_device = None if batch is None else batch.to(device)
    ours = (
        *myop.window_partition(xyz.to(device), on_device, window_size, shift, origin),
        myop.window_bins(xyz.to(device), window_size, bin_size, shift, origin),
    )
    expected = (
        *reference.window_partition(xyz, batch, window_size, shift, origin),
        reference.window_bins(xyz, window_size, bin_size, shift, origin),
    )
    torch.testing.assert_close(ours, expected, check_device=False)


def test_windows_sort_by_batch_then_z_y_x(device):
    xyz = [
        [1, 0, 0],
        [0, 0, 1],
        [0, 0, 0],
        [math.nan, -9, 0],
        [0, 1, 0],
        [0.5, 0, 0],
        [1, 1, 1],
        [0, math.inf, 0],
    ]
    batch = torch.tensor([5, 5, 5, -2, 5, 5, -2, -2], device=device)
    order, offsets = myop.window_partition(torch.tensor(xyz, device=device), batch, [1, 1, 1])
    assert order.tolist() == [6, 2, 5, 0, 4, 1, 3, 7]
    assert offsets.tolist() == [0, 1, 3, 4, 5, 6, 7, 8, 8]


coordinates = st.floats(-8, 8, width=32) | st.integers(-20, 20).map(lambda n: n / 10) | st.floats(width=32)


@given(
    points=st.lists(
        st.tuples(coordinates, coordinates, coordinates, st.sampled_from([0, 1, 2, -(2**63), 2**63 - 1])),
        max_size=20,
    ),
    window_size=st.lists(st.sampled_from([0.1, 0.3, 2.4, 1e-20, 1e20]), min_size=3, max_size=3),
    batched=st.booleans(),
    shift=st.booleans(),
    origin=st.none() | st.lists(st.sampled_from([0.0, -3.25, 0.1, 1e10]), min_size=3, max_size=3),
)
def test_any_points(device, points, window_size, batched, shift, origin):
    xyz = torch.tensor([point[:3] for point in points]).view(-1, 3)
    batch = torch.tensor([point[3] for point in points], dtype=torch.int64) if batched else None
    assert_like_the_reference(xyz, batch, window_size, shift, device, origin)


def test_more_windows_than_float32_can_count(device):
    xyz = torch.linspace(0, 9e18, 96).view(32, 3)
    assert_like_the_reference(xyz, None, [1e-20] * 3, False, device)


@pytest.mark.parametrize("spread", [0, 2**20, 2**21, 2**40])
@pytest.mark.parametrize("batches", [1, 3, 2**62])
def test_windows_whose_numbers_take_many_bits(device, spread, batches):
    places = torch.randint(spread + 1, (700, 3)).float()
    places[0, 0] = math.inf
    xyz, batch = places[torch.randint(700, (9000,))], torch.randint(-1, 2, (9000,)) * (batches // 2)
    assert_like_the_reference(xyz, batch, [1.0] * 3, False, device)


@pytest.mark.parametrize("shift", [False, True])
@pytest.mark.parametrize("origin", [None, [0.0, 0.3, -100.0]])
def test_points_on_the_edges(device, shift, origin):
    xyz = torch.randint(-200, 200, (30_000, 3)) * torch.tensor(0.1)
    xyz[::1000, 1] = math.nan
    assert_like_the_reference(xyz, torch.randint(3, (30_000,)), [2.4, 0.3, 4.8], shift, device, origin)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.int64, torch.float16, torch.float64])
def test_integer_points_and_floating_batches(device, dtype):
    indices = torch.randint(40, (500, 4)).to(dtype)
    assert_like_the_reference(indices[:, 1:], indices[:, 0], [6, 6, 6], True, device)
    assert_like_the_reference(indices[:, 1:], indices[:, 0], [6, 6, 6], True, device, [20.5, 0, 300])


@pytest.mark.parametrize("shift", [False, True])
def test_a_real_sweep(device, data_folder, shift):
    sweep = np.fromfile(data_folder / "data" / "kitti_000000.bin", np.float32).reshape(-1, 4)
    assert_like_the_reference(torch.from_numpy(sweep)[:, :3], None, [0.3] * 3, shift, device)


def test_an_origin_keeps_map_coordinates_precise(device):
    xyz = torch.zeros(10, 3, dtype=torch.float64, device=device)
    xyz[:, 1] = 5_428_000 + torch.arange(10, dtype=torch.float64) / 10
    offsets = myop.window_partition(xyz, None, [0.25] * 3, origin=[0, 5_428_000, 0])[1]
    assert offsets.diff()[:4].tolist() == [3, 2, 3, 2]
