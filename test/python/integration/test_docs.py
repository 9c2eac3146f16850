"""The docs' examples run, their links lead somewhere, and their figures are the recorded ones."""

import re
import runpy

import pytest
import torch

import myop
from bench import report
from helpers import HAS_TORCHSCRIPT, ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def _complete_examples():
    for page in PAGES:
        for code in re.findall(r"```python\n(import .*?)```", page.read_text(), flags=re.DOTALL):
            yield pytest.param(code, id=page.name)


@pytest.mark.parametrize("code", list(_complete_examples()))
def test_example_runs(code, tmp_path, monkeypatch):
    if "torch.jit" in code and not HAS_TORCHSCRIPT:
        pytest.skip("this torch has no TorchScript")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "example.py").write_text(code)
    assert "myop" in runpy.run_path("example.py")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\(([^):#]+)[)#]", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_conversion_of_camera_boxes():
    (code,) = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/migrating/openpcdet.md").read_text(), re.DOTALL
    )
    guide = {}
    exec(code, guide)
    boxes = torch.cat(
        [30 * torch.randn(50, 3), 1 + 4 * torch.rand(50, 3), 3 * torch.randn(50, 1)], 1
    ).double()
    height, width, length, ry = boxes[:, 3:, None].unbind(1)
    # KITTI's development kit puts a box at +-l/2, from 0 to -h and +-w/2, and rotates that about y.
    unit = 1.5 * (2 * torch.rand(3, 50, 200, dtype=torch.float64) - 1)
    x, y, z = unit[0] * length / 2, (unit[1] - 1) * height / 2, unit[2] * width / 2
    points = (
        torch.stack([x * ry.cos() + z * ry.sin(), y, z * ry.cos() - x * ry.sin()], 2) + boxes[:, None, :3]
    )
    inside = myop.points_in_boxes(guide["points_from_camera"](points), guide["from_camera"](boxes)[:, None])
    assert torch.equal(inside[:, 0], unit.abs().amax(0) <= 1)


def test_tables_are_those_of_the_results():
    assert report.PAGE.read_text() == report.page(), "run python -m bench.report"
