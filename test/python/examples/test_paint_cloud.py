"""examples/paint_cloud.py, and the clouds that it reads."""

import re

import numpy as np
import pytest

from helpers import ROOT, run_python
from support.clouds import CloudError, load_sweep, stereo_cloud


def striped_ground(count=3000):
    """A KITTI sweep whose reflectance changes smoothly from place to place."""
    xyz = np.random.default_rng(0).uniform([-10, -10, -1.8], [10, 10, -1.7], (count, 3))
    return np.column_stack([xyz, (1 + np.sin(xyz[:, 0])) / 2]).astype(np.float32)


def scores(picture, *arguments):
    for extra in ("matplotlib", "tqdm"):
        pytest.importorskip(extra, reason=f"needs {extra}, from the examples extra")
    printed = run_python(ROOT / "examples" / "paint_cloud.py", "--out", picture, *arguments)
    assert picture.read_bytes().startswith(b"\x89PNG")
    return [float(score) for score in re.findall(r"(\S+) dB", printed)]


def test_learns_the_default_cloud(tmp_path):
    pytest.importorskip("skimage", reason="needs scikit-image, from the examples extra")
    untrained, trained = scores(tmp_path / "out.png", "--points", 5000, "--steps", 100)
    assert trained > untrained + 0.3


def test_the_default_clouds_floor_is_level():
    pytest.importorskip("skimage", reason="needs scikit-image, from the examples extra")
    heights = stereo_cloud().xyz[:, 2]
    assert (heights < heights.min() + 0.08).float().mean() > 0.25


def test_learns_a_users_sweep(tmp_path, device):
    striped_ground().tofile(tmp_path / "sweep.bin")
    untrained, trained = scores(
        tmp_path / "out.png", tmp_path / "sweep.bin", "--steps", 100, "--device", device
    )
    assert trained > untrained + 3


def test_the_layout_is_told_from_the_contents(tmp_path):
    kitti = striped_ground(100)  # whose size suits both layouts
    kitti[7, 1] = np.nan
    kitti.tofile(tmp_path / "kitti.bin")
    nuscenes = np.column_stack([kitti * [1, 1, 1, 255], np.arange(100) % 32]).astype(np.float32)
    nuscenes[7] = np.nan
    nuscenes.tofile(tmp_path / "nu.pcd.bin")
    for name in ("kitti.bin", "nu.pcd.bin"):
        cloud = load_sweep(tmp_path / name)
        np.testing.assert_array_equal(cloud.xyz, np.delete(kitti, 7, 0)[:, :3])
        np.testing.assert_allclose(cloud.values, np.delete(kitti, 7, 0)[:, 3:], atol=1e-2)


@pytest.mark.parametrize(("name", "points"), [("kitti_000000.bin", 115_384), ("nuscenes_sweep.bin", 34_688)])
def test_real_sweeps(data_folder, name, points):
    assert len(load_sweep(data_folder / "data" / name).xyz) == points


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot be read"),
        (b"", "holds no finite points"),
        (striped_ground().tobytes()[:-3], "not rows of 4 float32"),
        (np.ones((21, 5), np.float32).tobytes()[:-4], "not rows of 5 float32"),
        (striped_ground().astype(np.float64).tobytes(), "does not hold metres"),
        (b"1.0 2.0 3.0 0.5\n" * 100, "does not hold metres"),
    ],
    ids=["missing", "empty", "truncated", "truncated nuScenes", "float64", "text"],
)
def test_an_unusable_file_says_why(tmp_path, content, message):
    if content is not None:
        (tmp_path / "sweep.bin").write_bytes(content)
    with pytest.raises(CloudError, match=message):
        load_sweep(tmp_path / "sweep.bin")
