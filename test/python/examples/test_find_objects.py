"""examples/find_objects.py, and the streets that it trains on."""

import math
import re
import subprocess
import sys

import numpy as np
import pytest
import torch

import myop
from helpers import ROOT, assert_close, run_python
from support.detector import decode, encode
from support.streets import MIN_HITS, Scenes, Simulator

EXAMPLE = ROOT / "examples" / "find_objects.py"


@pytest.fixture(autouse=True)
def _extras():
    for extra in ("matplotlib", "tqdm"):
        pytest.importorskip(extra, reason=f"needs {extra}, from the examples extra")


def run_example(picture, *arguments):
    printed = run_python(EXAMPLE, "--out", picture, *arguments)
    assert picture.read_bytes().startswith(b"\x89PNG")
    return float(re.search(r"held-out streets: (\S+)", printed)[1]), printed


def test_the_labels_hold_what_the_rays_hit(device):
    with device:
        scenes = Simulator()(3)
    assert (scenes.hits >= MIN_HITS).sum() > 15
    for points, cars, hits in zip(
        scenes.points.split(scenes.offsets.diff().tolist()), scenes.cars, scenes.hits, strict=True
    ):
        assert 10_000 < len(points) < 80_000
        assert torch.equal(myop.points_in_boxes(points[None], cars[None], 0.05)[0].sum(1), hits)
        assert not myop.box_iou_bev(cars, cars).triu(1).any()
        # The rays stop at a car's body, and not only at the ground below it.
        seen = cars[hits > 100]
        bodies = myop.points_in_boxes(points[None], seen[None], -0.3)[0].sum(1)
        assert (bodies > 0).all()


def test_boxes_survive_their_encoding():
    boxes = torch.tensor([[3.0, -9, -1, 4, 2, 1.5, 0.4], [0, 1, 0, 5, 1.7, 2, -1.2]])
    sites = boxes[:, :2].round() + 0.4
    assert_close(decode(encode(boxes, sites), sites), boxes)


def test_average_precision_by_hand():
    from find_objects import average_precision

    cars = torch.tensor([[x, 0, 0, 4, 2, 1.5, 0] for x in (0.0, 10, 20, 30, 40)])
    scene = Scenes(torch.empty(0, 3), torch.tensor([0, 0]), cars[None, :4], torch.tensor([[9, 9, 9, 1]]))
    # Right, ignored, wrong and right, of three cars.
    found = cars[[0, 3, 4, 1]], torch.tensor([0.9, 0.8, 0.7, 0.6])
    assert average_precision([found], [scene]) == pytest.approx((1 + 2 / 3) / 3)


def test_the_flags_and_the_saved_weights(tmp_path):
    np.array([[5, 0, 0.1, 0.5]], np.float32).tofile(tmp_path / "sweep.bin")
    flags = tmp_path / "sweep.bin", "--layout", "kitti", "--centres", 50, "--device", "cpu"
    score, printed = run_example(tmp_path / "first.png", *flags, "--steps", 3)
    assert "The ground seems to lie at z = 0.1 m" in printed
    assert "1 points. Boxes kept: 0" in printed
    assert run_example(tmp_path / "second.png", *flags, "--weights", tmp_path / "first.pt")[0] == score
    assert not (tmp_path / "second.pt").exists()


def test_a_cloud_that_is_out_of_reach_is_refused_before_training(tmp_path):
    np.save(tmp_path / "far.npy", np.full((9, 3), 300.0))
    result = subprocess.run(
        [sys.executable, EXAMPLE, tmp_path / "far.npy"], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 1
    assert "none of its points is within 51.2 m" in result.stderr


@pytest.mark.slow
def test_learns_to_find_cars(tmp_path, device):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(7)
        scene = Simulator()(1)
    np.save(tmp_path / "street.npy", scene.points)
    score, printed = run_example(
        tmp_path / "out.png", tmp_path / "street.npy", "--steps", 500, "--device", device
    )
    assert score > 0.75
    x, y = map(float, re.search(r"x (\S+) m, y (\S+) m", printed).groups())
    assert min(math.hypot(x - car[0], y - car[1]) for car in scene.cars[0].tolist()) < 0.7
