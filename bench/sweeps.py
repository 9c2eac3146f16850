"""Two LiDAR sweeps: as clouds, and as the stages of SphereFormer see them on SemanticKITTI."""

import functools
import itertools
import math
import os
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import myop
from bench.rows import scaled

FILES = ("kitti_000000.bin", "kitti_000001.bin")
HEADS = {1: 1, 3: 4, 5: 8}  # of each stage, in either branch
BINS = 24
RADIAL_STEP = 0.0125


def paths() -> list[Path]:
    """Empty if MYOP_DATA does not lead to the sweeps."""
    found = [Path(os.environ.get("MYOP_DATA", ""), "data", name) for name in FILES]
    return found if "MYOP_DATA" in os.environ and all(path.is_file() for path in found) else []


def are_there(family: str) -> bool:
    if not paths():
        print(f"Skipped {family}: it needs {' and '.join(FILES)} in $MYOP_DATA/data.", file=sys.stderr)
    return bool(paths())


def whole() -> list[Tensor]:
    """Each ``[N, 4]``, with the reflectance."""
    return [torch.from_numpy(np.fromfile(path, np.float32).reshape(-1, 4)) for path in paths()]


def _read() -> list[np.ndarray]:
    return [sweep[:, :3].numpy() for sweep in whole()]


def ragged(sizes: list[int]) -> list[Tensor]:
    """Random points of each sweep in turn."""
    sweeps = itertools.cycle(map(torch.from_numpy, _read()))
    return [points[torch.randperm(len(points))[:size]] for points, size in zip(sweeps, sizes, strict=False)]


def clouds(batch: int, size: int) -> Tensor:
    return torch.stack(ragged([size] * batch))


@dataclass(frozen=True)
class Scene:
    name: str
    xyz: Tensor
    batch: Tensor
    window_size: list[float]
    heads: int
    spherical: bool
    head_size: int = 16

    @functools.cached_property
    def partition(self) -> tuple[Tensor, Tensor]:
        return myop.window_partition(self.xyz, self.batch, self.window_size)

    @property
    def bin_size(self) -> list[float]:
        return [side / BINS for side in self.window_size]

    @property
    def bins(self) -> Tensor:
        return myop.window_bins(self.xyz, self.window_size, self.bin_size)

    @property
    def radius(self) -> Tensor | None:
        return self.xyz[:, 2].contiguous() if self.spherical else None

    def features(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(len(self.xyz), self.heads, self.head_size, dtype=dtype, device=self.xyz.device)

    def table(self) -> Tensor:
        length = 2 * BINS - (not self.spherical)
        return 0.2 * torch.randn(length, 3, self.heads, self.head_size, device=self.xyz.device)

    def scaled(self, scale: float) -> "Scene":
        """A part of the sweeps, or the same sweeps again as a larger batch."""
        count, times = scaled(len(self.xyz), scale), math.ceil(scale)
        batch = torch.cat([self.batch + i * len(FILES) for i in range(times)])
        return replace(self, xyz=self.xyz.repeat(times, 1)[:count], batch=batch[:count])

    def with_head_size(self, size: int) -> "Scene":
        """The same channels in fewer heads."""
        heads = self.heads * self.head_size // size
        return replace(self, name=f"{self.name}, D = {size}", heads=heads, head_size=size)


@functools.cache
def _voxel_means(side: float) -> tuple[Tensor, Tensor]:
    """Each occupied voxel's mean point, and its sweep."""
    sweeps = _read()
    xyz = np.concatenate(sweeps).clip(*np.array([[-51.2, -51.2, -4], [51.2, 51.2, 2.4]], np.float32))
    sweep = np.repeat(np.arange(len(sweeps)), [len(points) for points in sweeps])
    cells = np.column_stack([sweep, np.floor(xyz / np.float32(side)).astype(np.int64)])
    voxels, members = np.unique(cells, axis=0, return_inverse=True)
    means = [np.bincount(members, axis) / np.bincount(members) for axis in xyz.T]
    return torch.from_numpy(np.column_stack(means)).float(), torch.from_numpy(voxels[:, 0].copy())


def scene(stage: int, spherical: bool, device: torch.device) -> Scene:
    xyz, batch = _voxel_means(0.05 * 2 ** (stage - 1))
    window_size = [0.3 * 2 ** (stage - 1)] * 3
    if spherical:
        distance = xyz.norm(dim=1)
        azimuth = torch.atan2(xyz[:, 1], xyz[:, 0]).rad2deg() + 180
        xyz = torch.stack([azimuth, torch.atan2(xyz[:, :2].norm(dim=1), xyz[:, 2]).rad2deg(), distance], 1)
        window_size = [2 * 1.5 ** (stage - 1)] * 2 + [80.0]
    name = f"stage {stage} {'spherical' if spherical else 'cubic'}"
    return Scene(name, xyz.to(device), batch.to(device), window_size, HEADS[stage], spherical)
