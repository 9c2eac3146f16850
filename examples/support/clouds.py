"""Point clouds for the examples: one from a file, or the stereo cloud in scikit-image's wheel."""

import argparse
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from support.cloud_files import LAYOUTS, CloudError, read_cloud
from support.rgbd import STEREO_CENTRE, STEREO_FOCAL_LENGTH, ImageError, stereo_image

MAX_METRES = 1e4  # beyond which float32 loses millimetres
STEREO_TILT = math.radians(15)  # by which that camera looks down at its floor


@dataclass(frozen=True)
class Cloud:
    name: str
    xyz: Tensor  # [N, 3] in metres, with the sensor at the origin and z up
    values: Tensor  # [N, C] in [0, 1]: colour, reflectance, or nothing
    is_sweep: bool

    def subset(self, points: Tensor) -> "Cloud":
        return Cloud(self.name, self.xyz[points], self.values[points], self.is_sweep)

    def thinned(self, max_points: int) -> "Cloud":
        """At most that many points, picked at random but kept in order."""
        return self.subset(torch.randperm(len(self.xyz))[:max_points].sort().values)


def add_cloud_options(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument(
        "sweep",
        nargs="?",
        type=Path,
        help=f"a .bin, .ply, .pcd, .las or .npy file, in metres (default: {default})",
    )
    width = parser.add_mutually_exclusive_group()
    width.add_argument("--layout", choices=LAYOUTS, help="of a .bin file (default: told from its contents)")
    width.add_argument(
        "--columns",
        type=int,
        help="float32 numbers in a row of a .bin file: x, y, z, a value, and any others",
    )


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


def load_sweep(path: Path, layout: str | None = None, columns: int | None = None) -> Cloud:
    """Points that are not finite are left out."""
    xyz, values = read_cloud(path, layout, columns)
    finite = np.isfinite(xyz).all(1) & np.isfinite(values).all(1)
    xyz, values = xyz[finite], values[finite]
    if len(xyz) == 0:
        raise CloudError("it holds no finite points")
    middle = np.median(xyz, 0).round()
    if np.abs(middle).max() > MAX_METRES:
        print(f"{path.name} lies far from the origin, so {middle.tolist()} is subtracted from its points.")
        xyz = xyz - middle
    values = values - values.min(initial=0)
    values = values / values.max(initial=1)
    return Cloud(path.name, torch.from_numpy(xyz).float(), torch.from_numpy(values).float(), is_sweep=True)
