"""examples/find_objects.py."""

import math
import re

import numpy as np
import pytest

from helpers import ROOT, run_python


def run_example(picture, *arguments):
    pytest.importorskip("matplotlib", reason="needs matplotlib, from the examples extra")
    printed = run_python(ROOT / "examples" / "find_objects.py", "--out", picture, *arguments)
    assert picture.read_bytes().startswith(b"\x89PNG")
    assert re.findall(r"  (\w+).* ms\n", printed) == [
        "sampling",
        "grouping",
        "pooling",
        "scoring",
        "suppressing",
    ]
    return printed


def street(ground_points, car_points):
    """Level ground, and a block of a car's size at (8, -5) that is rotated by 60 degrees."""
    random = np.random.default_rng(0)
    ground = random.uniform([-15, -15, -1.72, 0], [15, 15, -1.68, 1], (ground_points, 4))
    car = random.uniform([-2.1, -0.95, -1.5, 0], [2.1, 0.95, 0.1, 1], (car_points, 4))
    place = (car[:, 0] + 1j * car[:, 1]) * np.exp(1j * math.pi / 3) + (8 - 5j)
    car[:, 0], car[:, 1] = place.real, place.imag
    return np.concatenate([ground, car]).astype(np.float32)


def test_the_default_cloud(tmp_path):
    pytest.importorskip("skimage", reason="needs scikit-image, from the examples extra")
    assert " at x " in run_example(tmp_path / "out.png", "--centres", 1000)


def test_finds_a_car_on_a_street(tmp_path, device):
    street(20_000, 3000).tofile(tmp_path / "sweep.bin")
    printed = run_example(tmp_path / "out.png", tmp_path / "sweep.bin", "--device", device)
    x, y, heading = map(float, re.search(r"x (\S+) m, y (\S+) m, heading (\d+)", printed).groups())
    assert math.hypot(x - 8, y + 5) < 0.7
    assert heading == 60


@pytest.mark.parametrize("points", [1, 500])
def test_an_empty_street(tmp_path, points):
    street(points, 0).tofile(tmp_path / "sweep.bin")
    assert "Boxes kept: 0" in run_example(tmp_path / "out.png", tmp_path / "sweep.bin")
