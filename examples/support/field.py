"""A radiance field on a hash grid (Müller et al. 2022), and how it is rendered."""

import math
import statistics
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import myop
from support.views import Views

HIDDEN = 64
CODE = 15  # what the first network tells the second
MIN_LIGHT = 1e-4  # samples that less reaches are dropped
MIN_ALPHA = 0.01  # of a step through an occupied cell


@dataclass(frozen=True)
class Settings:
    aabb_scale: int
    finest: int  # the resolution of the hash grid over the whole box
    step: float
    near: float

    @staticmethod
    def suiting(scene: Views) -> "Settings":
        """As fine as the pixels are at the scene's centre."""
        distance = max(statistics.median(float(view.pose[:, 3].norm()) for view in scene.views), 0.5)
        pixels_per_unit = statistics.median(view.lens.fl_x for view in scene.views) / distance
        return Settings(
            scene.aabb_scale,
            finest=round(min(max(3 * pixels_per_unit, 32), 2048)) * scene.aabb_scale,
            step=min(max(0.5 / pixels_per_unit, 3**0.5 / 1024), 1 / 64),
            near=0.15 * distance,
        )


@dataclass(frozen=True)
class Rendering:
    color: Tensor  # on black
    opacity: Tensor
    depth: Tensor
    distortion: Tensor
    marched: int  # samples
    lit: int  # those of them that light reaches


def _quadratics(directions: Tensor) -> Tensor:
    """These span the spherical harmonics up to degree 2."""
    return torch.cat([directions, directions * directions, directions * directions.roll(1, 1)], 1)


class Field(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        inner = torch.tensor([-0.5, -0.5, -0.5, 0.5, 0.5, 0.5])
        cells = min(max(8 * round(1 / settings.step / 32), 32), 128)
        self.grid = myop.nn.OccupancyGrid(inner, cells, cascades=settings.aabb_scale.bit_length())
        levels = min(2 * round(math.log2(settings.finest / 16)) + 2, 16)
        self.encoding = myop.nn.HashGrid(
            levels,
            log2_table_size=min((settings.finest**2).bit_length(), 19),
            per_level_scale=(settings.finest / 16) ** (1 / (levels - 1)),
            aabb=settings.aabb_scale * inner,
        )
        self.shape = nn.Sequential(
            nn.Linear(self.encoding.out_features, HIDDEN, bias=False),
            nn.ReLU(inplace=True),
            nn.Linear(HIDDEN, 1 + CODE, bias=False),
        )
        self.paint = nn.Sequential(
            nn.Linear(CODE + 9, HIDDEN),
            nn.ReLU(inplace=True),
            nn.Linear(HIDDEN, HIDDEN),
            nn.ReLU(inplace=True),
            nn.Linear(HIDDEN, 3),
            nn.Sigmoid(),
        )

    def density_and_code(self, points: Tensor) -> tuple[Tensor, Tensor]:
        logarithm, code = self.shape(self.encoding(points)).split([1, CODE], 1)
        return logarithm[:, 0].clamp(max=15).exp(), code

    def density(self, points: Tensor) -> Tensor:
        return self.density_and_code(points)[0]

    def update_grid(self, points: int) -> None:
        """By looking at about this many points."""
        fraction = min(points / self.grid.density.numel(), 1)
        self.grid.update(
            self.density, MIN_ALPHA / self.settings.step, fraction=fraction, chunk=max(points // 8, 1)
        )

    def forward(self, origins: Tensor, directions: Tensor) -> Rendering:
        settings = self.settings
        t_starts, t_ends, ray_ids, offsets = self.grid(
            origins,
            directions,
            settings.step,
            near=settings.near,
            cone_angle=1 / 256 if settings.aabb_scale > 1 else 0,
            jitter=torch.rand_like(origins[:, 0]) if self.training else None,
        )
        rays = torch.cat([origins, directions], 1).index_select(0, ray_ids)
        points = torch.addcmul(rays[:, :3], (t_starts + t_ends)[:, None], rays[:, 3:], value=0.5)

        # Most samples lie behind a surface, and a pass without colours or gradients finds them.
        with torch.no_grad():
            weights = myop.volume_render(
                self.density(points), points[:, :0], t_starts, t_ends, offsets, MIN_LIGHT
            )[3]
        lit = weights.nonzero()[:, 0]
        t_starts, t_ends, ray_ids, points = (
            t.index_select(0, lit) for t in (t_starts, t_ends, ray_ids, points)
        )
        offsets = torch.searchsorted(lit, offsets)

        sigmas, code = self.density_and_code(points)
        colors = self.paint(torch.cat([code, _quadratics(directions).index_select(0, ray_ids)], 1))
        color, opacity, depth, lit_weights = myop.volume_render(sigmas, colors, t_starts, t_ends, offsets)
        distortion = myop.distortion_loss(lit_weights, t_starts.log(), t_ends.log(), offsets)
        return Rendering(color, opacity, depth, distortion, len(weights), len(lit))
