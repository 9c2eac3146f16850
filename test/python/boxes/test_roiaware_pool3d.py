"""roiaware_pool3d and first_box."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import myop
from boxes.rows import random_boxes
from helpers import FLOATS, assert_matches_float64, dtype_name
from myop import reference

pytestmark = pytest.mark.kernel


def pool(device, points, features, box, cells, *options):
    tensors = (
        torch.tensor(values, dtype=torch.float32, device=device) for values in (points, features, [box])
    )
    points, features, boxes = tensors
    return myop.roiaware_pool3d(points, features[:, None], boxes, cells, *options).flatten().tolist()


def test_cells_turn_with_the_box(device):
    scene = [[0, 1, 0], [0, 1.5, 0], [0, -1, 0]], [-3, -1, 5], [0, 0, 0, 4, 2, 2, math.pi / 2], [2, 1, 1]
    assert pool(device, *scene) == [5, -1]
    assert pool(device, *scene, "mean") == [5, -2]
    assert pool(device, *scene, "max", 1) == [5, -3]
    assert pool(device, *scene, "max", 0) == [0, 0]


def test_the_top_face_belongs_to_the_last_cell(device):
    assert pool(device, [[0, 0, 1], [0, 0, -1]], [7, 3], [0, 0, 0, 2, 2, 2, 0], [1, 1, 3]) == [3, 0, 7]


def test_an_axis_may_have_more_than_256_cells(device):
    pooled = pool(device, [[140.5, 0, 0]], [7], [0, 0, 0, 300, 2, 2, 0], [300, 1, 1])
    assert pooled == [7 * (cell == 290) for cell in range(300)]


def test_every_point_of_a_full_cell_counts(device):
    scene = [[0, 0, 0]] * 128, list(range(128)), [0, 0, 0, 1, 1, 1, 0], [1, 1, 1]
    assert (pool(device, *scene), pool(device, *scene, "mean")) == ([127], [63.5])


def test_the_first_of_equal_maxima_takes_the_gradient(device):
    features = torch.tensor([[1.0], [2], [2]], device=device, requires_grad=True)
    boxes = torch.tensor([[0.0, 0, 0, 1, 1, 1, 0]] * 2, device=device)
    myop.roiaware_pool3d(torch.zeros(3, 3, device=device), features, boxes, [1, 1, 1]).sum().backward()
    assert features.grad.flatten().tolist() == [0, 2, 0]


def assert_pools_match(device, count, boxes, channels, *options, dtype=torch.float32):
    # In float64, so that no point is within rounding of a cell's face.
    inputs = [torch.randn(count, 3).double(), torch.randn(count, channels).to(dtype), random_boxes(boxes)]
    assert_matches_float64(
        lambda *tensors: myop.roiaware_pool3d(*tensors, *options),
        lambda *tensors: reference.roiaware_pool3d(*tensors, *options),
        [tensor.to(device) for tensor in inputs],
        1,
    )


@given(
    sizes=st.tuples(st.integers(0, 700), st.integers(0, 5), st.integers(0, 70)),
    cells=st.lists(st.integers(1, 9), min_size=3, max_size=3),
    reduce=st.sampled_from(["max", "mean"]),
    max_points=st.none() | st.integers(0, 9),
)
def test_any_small_sizes(device, sizes, cells, reduce, max_points):
    torch.manual_seed(sizes[0])
    assert_pools_match(device, *sizes, cells, reduce, max_points)


@pytest.mark.parametrize("reduce", ["max", "mean"])
@pytest.mark.parametrize("max_points", [None, 127])
@pytest.mark.parametrize(
    ("count", "boxes", "channels", "cells"),
    [
        (60_000, 2, 5, [1, 1, 2]),
        (3000, 150, 128, [4, 4, 4]),
        (20_000, 3, 2, [40, 41, 42]),
        (70, 3000, 1, [3, 2, 1]),
    ],
    ids=["crowded", "wide", "fine", "many_boxes"],
)
def test_larger_sizes(device, count, boxes, channels, cells, reduce, max_points):
    assert_pools_match(device, count, boxes, channels, cells, reduce, max_points)


@pytest.mark.parametrize("dtype", FLOATS, ids=dtype_name)
@pytest.mark.parametrize("reduce", ["max", "mean"])
@pytest.mark.parametrize("channels", [3, 8])
def test_crowded_cells_in_every_type(device, dtype, reduce, channels):
    assert_pools_match(device, 5000, 3, channels, [1, 2, 2], reduce, dtype=dtype)


@given(batch=st.integers(0, 3), count=st.integers(0, 1200), boxes=st.integers(0, 600))
def test_first_box_agrees_with_points_in_boxes(device, batch, count, boxes):
    torch.manual_seed(count)
    points = 9 * torch.randn(batch, count, 3, device=device) * torch.tensor([1, 1, 0.1], device=device)
    boxes = random_boxes(batch, boxes, spread=9).to(points)
    inside = myop.points_in_boxes(points, boxes, 0.1)
    before = (inside.cumsum(1) == 0).sum(1)
    assert torch.equal(myop.first_box(points, boxes, 0.1), before.where(inside.any(1), -1))
