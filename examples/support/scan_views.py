"""Volume renderings of a scan."""

import math

import torch
from torch import Tensor
from torch.nn import functional

import myop
from support.cameras import Lens, looking_at_origin, to_world
from support.views import View, Views
from support.volumes import Scan

FAINTEST = 0.2  # of the intensities that show
DENSITY = 120  # of the brightest, where the scan's longest side is 1
STEP = 1 / 400
LIGHT = functional.normalize(torch.tensor([0.5, -0.4, 0.8]), dim=0)
TINTS = torch.tensor([[0.3, 0.02, 0.1], [0.6, 0.1, 0.12], [0.9, 0.45, 0.3], [1, 0.9, 0.7], [0.7, 0.9, 1]])
RAYS_AT_A_TIME = 1 << 14


def _cropped(voxels: Tensor) -> Tensor:
    """To the part that shows, and a voxel more."""
    for axis in range(3):
        shown = (voxels.movedim(axis, 0).flatten(1).amax(1) > FAINTEST).nonzero()
        first, last = max(int(shown[0]) - 1, 0), min(int(shown[-1]) + 1, voxels.shape[axis] - 1)
        voxels = voxels.narrow(axis, first, last + 1 - first)
    return voxels


def render_scan(scan: Scan, lens: Lens, pose: Tensor) -> Tensor:
    """Colour times opacity, and opacity, as [height, width, 4]. The longest side spans [-0.45, 0.45]."""
    voxels = _cropped(scan.voxels)
    size = (scan.spacing * torch.tensor(voxels.shape)).to(voxels)
    half = 0.45 * size / size.max()
    occupancy = functional.max_pool3d(voxels[None], 3, 1, 1)[0] > FAINTEST
    smooth = functional.avg_pool3d(functional.pad(voxels[None], [2] * 6), 3, 1)[0]
    slopes = torch.stack(torch.gradient(smooth, spacing=scan.spacing.tolist()), 3)[1:-1, 1:-1, 1:-1]
    grid = torch.cat([voxels[..., None], slopes], 3)

    parts = []
    for part in lens.directions(voxels.device).split(RAYS_AT_A_TIME):
        origins, directions = to_world(pose.to(voxels), part)
        t_starts, t_ends, ray_ids, offsets = myop.march_rays(
            origins, directions, occupancy, torch.cat([-half, half]), STEP
        )
        points = origins[ray_ids] + (t_starts + t_ends)[:, None] / 2 * directions[ray_ids]
        intensity, slope = myop.trilinear_grid(grid, points / half, "border", align_corners=False).split(
            [1, 3], 1
        )
        tints = myop.trilinear_grid(
            TINTS.to(voxels)[:, None, None], (2 * intensity - 1).expand(-1, 3), "border"
        )
        lit = 0.7 - 0.3 * functional.normalize(slope, dim=1) @ LIGHT.to(voxels)
        sigmas = DENSITY * (intensity[:, 0] - FAINTEST).clamp(min=0)
        color, opacity, _, _ = myop.volume_render(sigmas, tints * lit[:, None], t_starts, t_ends, offsets)
        parts.append(torch.cat([color, opacity[:, None]], 1))
    return torch.cat(parts).view(lens.height, lens.width, 4).clamp(0, 1)


def _lens(width: int, height: int) -> Lens:
    return Lens(width, height, 1.9 * width, 1.9 * width, width / 2, height / 2)


def portrait(scan: Scan, width: int, height: int) -> Tensor:
    """From above and one side, on black, as [height, width, 3]."""
    return render_scan(scan, _lens(width, height), looking_at_origin(torch.tensor([0.9, -1.3, 1.6])))[..., :3]


def views_around(scan: Scan, count: int, side: int) -> Views:
    """From places that a spiral spreads evenly over a sphere."""
    heights = torch.linspace(0.95, -0.95, count)
    angles = math.pi * (3 - 5**0.5) * torch.arange(count)
    radii = (1 - heights.square()).sqrt()
    poses = looking_at_origin(2 * torch.stack([radii * angles.cos(), radii * angles.sin(), heights], 1))
    lens = _lens(side, side)
    views = []
    for number, pose in enumerate(poses):
        color, opacity = render_scan(scan, lens, pose).cpu().split([3, 1], 2)
        straight = torch.cat([(color / opacity.clamp(min=1e-6)).clamp(max=1), opacity], 2)
        views.append(View(f"view_{number:02}", lens, pose, (255 * straight).round().byte()))
    return Views(views, aabb_scale=1, missing=[])
