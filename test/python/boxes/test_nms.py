"""nms, nms_bev and nms3d."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import myop
from bench.timing import peak_bytes
from boxes.rows import footprints, random_boxes
from helpers import load_case

pytestmark = pytest.mark.kernel
ROTATED = [(myop.nms_bev, myop.box_iou_bev), (myop.nms3d, myop.box_iou3d)]


def test_heights_count_only_in_3d(device):
    cubes = torch.tensor([[0, 0, z, 1, 1, 1, 0.0] for z in (0, 3)], device=device)
    scores = torch.tensor([0.4, 0.9], device=device)
    assert myop.nms3d(cubes, scores, 0.5).tolist() == [1, 0]
    assert myop.nms_bev(cubes, scores, 0.5).tolist() == [1]


def test_float16_does_not_overflow(device):
    boxes = torch.tensor([[0, 0, 400, 400], [8, 8, 408, 408]], dtype=torch.float16, device=device)
    assert myop.nms(boxes, boxes.new_ones(2), 0.5, torch.tensor([500, 500], device=device)).tolist() == [0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("power", [-0.8, 0.8])
def test_areas_may_leave_the_range_of_their_type(device, dtype, power):
    boxes = torch.tensor([[0, 0, 4, 4], [0, 0, 4, 3], [0, 0, 4, 1], [4, 0, 8, 4]], dtype=dtype, device=device)
    assert myop.nms(boxes * torch.finfo(dtype).max ** power, boxes.new_ones(4), 0.5).tolist() == [0, 2, 3]


@pytest.mark.parametrize(
    ("nms", "box"), [(myop.nms, [0, 0, 1, 1]), (myop.nms_bev, [5, 5, 5, 4, 2, 1, 0.3])], ids=["2d", "bev"]
)
def test_many_equal_boxes_take_little_memory(device, nms, box):
    boxes = torch.tensor(box, dtype=torch.float32, device=device).repeat(400_000, 1)
    scores = boxes.new_ones(len(boxes))
    assert nms(boxes, scores, 0.5).tolist() == [0]
    assert peak_bytes(lambda: nms(boxes, scores, 0.5), device) < 64 << 20


def test_an_iou_equal_to_the_threshold_stays(device):
    boxes = torch.tensor([[0, 0, 2, 1], [0, 0, 1, 1], [2, 0, 3, 1], [0, 0, 2, 1.0]], device=device)
    kept = [myop.nms(boxes, boxes.new_ones(4), threshold).tolist() for threshold in (0.0, 0.5, 1.0)]
    assert kept == [[0, 2], [0, 1, 2], [0, 1, 2, 3]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_order_of_odd_scores(device, dtype):
    scores = torch.tensor(
        [math.nan, -0.0, -math.inf, 0.0, math.inf, -math.nan, 1e-40, -2, -1], dtype=dtype, device=device
    )
    nothing = torch.zeros(len(scores), 4, device=device)
    assert myop.nms(nothing, scores, 0.0).tolist() == [4, 6, 1, 3, 8, 7, 2, 0, 5]


def test_scores_and_labels_keep_their_precision(device):
    boxes = torch.tensor([[0, 0, 1, 1.0]] * 3, device=device)
    scores = torch.tensor([1, 1 + 1e-12, 0], dtype=torch.float64, device=device)
    assert myop.nms(boxes, scores, 0.5, torch.tensor([0, 0, 2**32], device=device)).tolist() == [1, 2]


# The long one would keep racecheck busy for minutes.
@pytest.mark.parametrize("count", [70, pytest.param(2500, marks=pytest.mark.slow)])
def test_a_chain_in_which_each_box_decides_the_next(device, count):
    left = torch.arange(float(count), device=device)
    boxes = torch.stack([left, 0 * left, left + 4, 0 * left + 1], 1)
    assert myop.nms(boxes, -left, 0.5).tolist() == list(range(0, count, 2))


@pytest.mark.parametrize(("count", "spread"), [(100, 2), (1024, 99), (1025, 5), (9000, 10), (12_000, 100)])
@pytest.mark.parametrize("threshold", [0.1, 0.5, 0.7])
def test_matches_torchvision(device, count, spread, threshold):
    ops = pytest.importorskip("torchvision.ops")
    boxes, scores = footprints(random_boxes(count, spread=spread)).float(), torch.randperm(count).float()
    assert torch.equal(
        myop.nms(boxes.to(device), scores.to(device), threshold).cpu(), ops.nms(boxes, scores, threshold)
    )

    labels = torch.randint(4, (count,))
    classes = [(labels == label).nonzero()[:, 0] for label in range(4)]
    expected = torch.cat(
        [members[ops.nms(boxes[members], scores[members], threshold)] for members in classes]
    )
    ours = myop.nms(boxes.to(device), scores.to(device), threshold, labels.to(device))
    assert torch.equal(ours.cpu(), expected[scores[expected].argsort(descending=True)])


@pytest.mark.parametrize(("nms", "iou"), ROTATED, ids=["bev", "3d"])
@given(
    count=st.integers(0, 2500),
    spread=st.sampled_from([3, 10, 40]),
    threshold=st.floats(0, 1),
    classes=st.integers(1, 3),
)
def test_a_box_goes_exactly_if_a_kept_one_overlaps_it(device, nms, iou, count, spread, threshold, classes):
    torch.manual_seed(count)
    boxes = random_boxes(count, spread=spread).to(device, torch.float32)
    labels = torch.randint(classes, (count,), device=device)
    rank = torch.randperm(count, device=device)
    kept = nms(boxes, -rank.float(), threshold, labels)
    removes = (
        (iou(boxes[kept], boxes) > threshold) & (labels[kept, None] == labels) & (rank[kept, None] < rank)
    )
    left = (~removes.any(0)).nonzero()[:, 0]
    assert torch.equal(kept, left[rank[left].argsort()])


def test_matches_openpcdet(device, data_folder):
    case = load_case(data_folder, "boxes", device)
    assert torch.equal(
        myop.nms_bev(case["boxes"], case["scores"], float(case["threshold"])), case["keep_bev"]
    )
