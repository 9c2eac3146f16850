"""points_in_boxes and roipool3d."""

import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import myop
from boxes.rows import random_boxes
from helpers import assert_matches_float64, deterministic, load_case
from myop import reference

pytestmark = pytest.mark.kernel
CUBE = [0, 0, 0, 2, 2, 2, 0.0]


def test_pooling_by_hand(device):
    points = torch.tensor([[[x, 0, 0] for x in (0, 0.5, 5)]], device=device)
    features = torch.tensor([[[10.0], [20], [30]]], device=device, requires_grad=True)
    boxes = torch.tensor([[CUBE, [9, *CUBE[1:]]]], device=device)
    pooled, count = myop.roipool3d(points, features, boxes, 4)
    assert pooled.tolist() == [[[[0, 0, 0, 10], [0.5, 0, 0, 20]] * 2, [[0] * 4] * 4]]
    assert count.tolist() == [[2, 0]]
    assert torch.autograd.grad(pooled.sum(), features)[0].flatten().tolist() == [2, 2, 0]


def test_a_box_is_closed_and_grows_by_the_margin(device):
    points = torch.tensor(
        [[[1, -1, 1], [1.25, 0, 0], [0, 0, -1.25], [0, 1.3, 0], [0.5, 0, 0]]], device=device
    )
    cube = torch.tensor([[CUBE]], device=device)
    found = [
        myop.points_in_boxes(points, cube, margin).flatten().tolist() for margin in (0.0, 0.25, -0.5, -2.0)
    ]
    assert found == [[1, 0, 0, 0, 1], [1, 1, 1, 0, 1], [0, 0, 0, 0, 1], [0] * 5]


def test_the_heading_turns_counter_clockwise(device):
    points = torch.tensor([[[1.0, 1, 0], [1, -1, 0]]], device=device)
    box = torch.tensor([[[0, 0, 0, 4, 0.2, 1, math.pi / 4]]], device=device)
    assert myop.points_in_boxes(points, box).flatten().tolist() == [True, False]


def test_no_margin_helps_what_is_not_valid(device):
    points = torch.tensor([[[0, 0, 0], [0, 0, math.inf], [math.nan, 0, 0]]], device=device)
    boxes = torch.tensor([[CUBE] * 4], device=device)
    boxes[0, 1, 3], boxes[0, 2, 5], boxes[0, 3, 6] = 0, math.inf, math.nan
    assert myop.points_in_boxes(points, boxes, 1e300).nonzero().tolist() == [[0, 0, 0]]


@given(sizes=st.tuples(*(st.integers(0, most) for most in (2, 5000, 9, 40, 300))), ordered=st.booleans())
def test_any_sizes(device, sizes, ordered):
    batch, size, channels, count, samples = sizes
    torch.manual_seed(0)
    points, features = (
        torch.randn(batch, size, width, dtype=torch.float64, device=device) for width in (3, channels)
    )
    boxes = random_boxes(batch, count, spread=2).to(device)
    assert torch.equal(myop.points_in_boxes(points, boxes), reference.points_in_boxes(points, boxes))
    with deterministic(ordered):
        assert_matches_float64(
            lambda *inputs: myop.roipool3d(*inputs, samples),
            lambda *inputs: reference.roipool3d(*inputs, samples),
            [points, features, boxes],
            1,
        )


def test_matches_openpcdet(device, data_folder):
    case = load_case(data_folder, "roipool3d", device)
    pooled, count = myop.roipool3d(case["points"], case["features"], case["boxes"], 16)
    assert torch.equal(pooled, case["pooled"])
    assert torch.equal(count == 0, case["empty"].bool())


def test_counts_are_near_those_that_nuscenes_gives(device, data_folder):
    sweep = np.fromfile(data_folder / "data" / "nuscenes_sweep.bin", np.float32).reshape(1, -1, 5)
    labels = json.loads((data_folder / "data" / "nuscenes_boxes.json").read_text())["boxes"]
    boxes = torch.tensor([[label["box"] for label in labels]], device=device)
    counts = myop.points_in_boxes(torch.from_numpy(sweep).to(device)[..., :3], boxes).sum(2)[0].cpu()
    given = torch.tensor([label["num_lidar_pts"] for label in labels])
    assert (counts - given).abs().sum() < 0.05 * given.sum()
