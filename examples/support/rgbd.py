"""RGB-D images for the examples: a pair of files, or the stereo pair in scikit-image's wheel."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

# Of the Middlebury motorcycle, in pixels.
STEREO_FOCAL_LENGTH = 994.978
STEREO_CENTRE = (311.193, 254.877)


class ImageError(ValueError):
    """The files are not an RGB-D image that can be used. The message says why."""


@dataclass(frozen=True)
class Rgbd:
    name: str
    colour: Tensor  # [3, H, W] in [0, 1]
    depth: Tensor  # [1, H, W] in metres, with NaN at holes


def stereo_image() -> Rgbd:
    """The Middlebury 2014 motorcycle (Scharstein et al.), with the depth of its measured disparity."""
    try:
        from skimage import data
    except ImportError as error:
        raise ImageError("it needs scikit-image: pip install scikit-image, or pass your own data") from error
    left, _, disparity = data.stereo_motorcycle()
    baseline, disparity_offset = 0.193001, 31.086
    depth = STEREO_FOCAL_LENGTH * baseline / (disparity + disparity_offset)
    return _from_arrays("the stereo motorcycle", left / 255, np.where(np.isfinite(disparity), depth, np.nan))


def _from_arrays(name: str, colour: np.ndarray, depth: np.ndarray) -> Rgbd:
    return Rgbd(
        name, torch.from_numpy(colour).float().permute(2, 0, 1), torch.from_numpy(depth).float()[None]
    )


def _read(path: Path, as_colour: bool) -> np.ndarray:
    from PIL import Image

    try:
        with Image.open(path) as image:
            has_16_bit_levels = image.mode.startswith("I")
            if as_colour and has_16_bit_levels:
                raise ImageError(f"{path} has one 16-bit channel, like a depth map. The colour comes first")
            if not as_colour and not has_16_bit_levels:
                raise ImageError(f"{path} must have one 16-bit channel, but its mode is {image.mode}")
            return np.asarray(image.convert("RGB") if as_colour else image, np.float32)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ImageError(f"{path} cannot be read as an image: {error}") from error


def load_image(colour_path: Path, depth_path: Path, depth_scale: float) -> Rgbd:
    """`depth_scale` is the number of levels to a metre. Level 0 is a hole, and so is the highest."""
    colour, levels = _read(colour_path, as_colour=True), _read(depth_path, as_colour=False)
    if colour.shape[:2] != levels.shape:
        sizes = [" x ".join(map(str, image.shape[1::-1])) for image in (colour, levels)]
        raise ImageError(
            f"the colour has {sizes[0]} pixels and the depth {sizes[1]}, but they must be aligned"
        )
    measured = (levels > 0) & (levels < 2**16 - 1)
    if not measured.any():
        raise ImageError(f"{depth_path} has nothing but holes")
    return _from_arrays(colour_path.name, colour / 255, np.where(measured, levels / depth_scale, np.nan))
