"""examples/restore_rgbd.py, and the images that it reads."""

import re

import numpy as np
import pytest
import torch

from helpers import ROOT, run_python
from support.rgbd import ImageError, load_image, stereo_image

Image = pytest.importorskip("PIL.Image", reason="needs pillow, from the examples extra")


def write_tiles(folder):
    """Tiles of 4 x 4 pixels, each with a colour and a depth of its own, and a few holes."""
    random = np.random.default_rng(0)
    colour = random.integers(64, 192, (24, 36, 3), np.uint8).repeat(4, 0).repeat(4, 1)
    depth = random.integers(500, 60_000, (24, 36), np.uint16).repeat(4, 0).repeat(4, 1)
    depth[random.random(depth.shape) < 0.01] = 0
    paths = folder / "colour.png", folder / "depth.png"
    for array, path in zip((colour, depth), paths, strict=True):
        Image.fromarray(array).save(path)
    return paths, colour, depth


def test_depth_helps_where_it_tells_the_edges(tmp_path, device):
    for extra in ("matplotlib", "tqdm"):
        pytest.importorskip(extra, reason=f"needs {extra}, from the examples extra")
    picture = tmp_path / "out.png"
    options = "--depth-scale", 5000, "--steps", 60, "--device", device, "--out", picture
    printed = run_python(ROOT / "examples" / "restore_rgbd.py", *write_tiles(tmp_path)[0], *options)
    noisy, without_depth, with_depth = map(float, re.findall(r"(\S+) dB", printed))
    assert without_depth > noisy + 5
    assert with_depth > without_depth + 1
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_levels_become_metres_and_holes(tmp_path):
    paths, colour, depth = write_tiles(tmp_path)
    image = load_image(*paths, depth_scale=5000)
    np.testing.assert_allclose(image.colour.permute(1, 2, 0), colour / 255, rtol=1e-6)
    np.testing.assert_allclose(image.depth[0], np.where(depth > 0, depth / 5000, np.nan), rtol=1e-6)


def test_the_default_image():
    pytest.importorskip("skimage", reason="needs scikit-image, from the examples extra")
    image = stereo_image()
    assert image.colour.shape == (3, 500, 741)
    assert 0.05 < image.depth.isnan().float().mean() < 0.1
    assert 2.5 < image.depth.nanmedian() < 3


def test_a_real_sensors_image(data_folder):
    image = load_image(*(data_folder / "data" / f"nyu_{kind}.png" for kind in ("color", "depth")), 1000)
    assert image.depth.shape == (1, 425, 560)
    torch.testing.assert_close(image.depth.isnan().float().mean(), torch.tensor(0.17), rtol=0, atol=0.01)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda colour, depth: depth.unlink(), "cannot be read"),
        (lambda colour, depth: depth.write_bytes(depth.read_bytes()[:200]), "cannot be read"),
        (lambda colour, depth: colour.write_text("text"), "cannot be read"),
        (lambda colour, depth: colour.write_bytes(depth.read_bytes()), "The colour comes first"),
        (lambda colour, depth: Image.new("L", (144, 96)).save(depth), "must have one 16-bit channel"),
        (
            lambda colour, depth: Image.new("I;16", (72, 48), 9).save(depth),
            "144 x 96 pixels and the depth 72 x 48",
        ),
        (lambda colour, depth: Image.new("I;16", (144, 96)).save(depth), "nothing but holes"),
    ],
    ids=["missing", "truncated", "text", "swapped", "8_bits", "smaller", "holes"],
)
def test_an_unusable_file_says_why(tmp_path, spoil, message):
    paths = write_tiles(tmp_path)[0]
    spoil(*paths)
    with pytest.raises(ImageError, match=message):
        load_image(*paths, depth_scale=1000)
