"""Point clouds for the examples: a LiDAR sweep from a file, or the stereo cloud in scikit-image's wheel."""

import argparse
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from support.rgbd import STEREO_CENTRE, STEREO_FOCAL_LENGTH, ImageError, stereo_image

# KITTI stores x, y, z and reflectance. nuScenes adds the laser's number.
COLUMNS = {"kitti": 4, "nuscenes": 5}
STEREO_TILT = math.radians(15)  # by which that camera looks down at its floor


class CloudError(ValueError):
    """The file is not a cloud that can be used. The message says why."""


@dataclass(frozen=True)
class Cloud:
    name: str
    xyz: Tensor  # [N, 3] in metres, with the sensor at the origin and z up
    values: Tensor  # [N, C] in [0, 1]: colour, or reflectance
    is_sweep: bool

    def subset(self, points: Tensor) -> "Cloud":
        return Cloud(self.name, self.xyz[points], self.values[points], self.is_sweep)

    def thinned(self, max_points: int) -> "Cloud":
        """At most that many points, picked at random but kept in order."""
        return self.subset(torch.randperm(len(self.xyz))[:max_points].sort().values)


def add_cloud_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sweep", nargs="?", type=Path, help="a KITTI or nuScenes .bin file (default: a stereo cloud)"
    )
    parser.add_argument("--layout", choices=COLUMNS, help="of the file (default: told from its contents)")


def stereo_cloud() -> Cloud:
    """The pixels of the stereo image that have a depth."""
    try:
        image = stereo_image()
    except ImageError as error:
        raise CloudError(str(error)) from error
    rows, columns = image.depth[0].isfinite().nonzero().unbind(1)
    left, up = STEREO_CENTRE[0] - columns, STEREO_CENTRE[1] - rows
    rays = torch.stack([torch.full_like(up, STEREO_FOCAL_LENGTH), left, up], 1) / STEREO_FOCAL_LENGTH
    cos, sin = math.cos(STEREO_TILT), math.sin(STEREO_TILT)
    xyz = (
        image.depth[0, rows, columns, None] * rays @ torch.tensor([[cos, 0, -sin], [0, 1, 0], [sin, 0, cos]])
    )
    return Cloud(image.name, xyz, image.colour[:, rows, columns].T.contiguous(), is_sweep=False)


def _guess_columns(floats: np.ndarray) -> int:
    """A size may suit both layouts, so nuScenes is told by its fifth column: whole numbers, and small."""
    lasers = floats[4::5][np.isfinite(floats[4::5])]
    numbered = len(lasers) > 0 and np.all((lasers == lasers.round()) & (lasers >= 0) & (lasers < 256))
    return COLUMNS["nuscenes" if numbered else "kitti"]


def load_sweep(path: Path, layout: str | None = None) -> Cloud:
    """Points that are not finite are left out."""
    if path.suffix.lower() != ".bin":
        raise CloudError("it is not a .bin file from KITTI or nuScenes")
    try:
        content = path.read_bytes()
    except OSError as error:
        raise CloudError(f"it cannot be read: {error.strerror}") from error
    floats = np.frombuffer(content, "<f4", len(content) // 4)
    columns = COLUMNS[layout] if layout else _guess_columns(floats)
    if len(content) % (4 * columns):
        raise CloudError(f"its {len(content):,} bytes are not rows of {columns} float32 numbers")
    rows = floats.reshape(-1, columns)[:, :4]
    rows = rows[np.isfinite(rows).all(1)]
    if len(rows) == 0:
        raise CloudError("it holds no finite points")
    if not 1e-3 < np.median(np.abs(rows[:, :3])) < 1e4 or (rows[:, 3] < 0).mean() > 0.01:
        raise CloudError(
            f"read as rows of {columns} float32 numbers, it does not hold metres and reflectance"
        )
    points = torch.from_numpy(rows)
    reflectance = points[:, 3:].clamp(min=0)
    return Cloud(path.name, points[:, :3], reflectance / reflectance.max().clamp(min=1), is_sweep=True)
