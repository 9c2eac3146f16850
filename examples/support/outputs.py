"""What is made of a trained field: pictures, an orbit, a mesh and an exported model."""

import math
import subprocess
from pathlib import Path

import numpy as np
import torch
from matplotlib import colormaps
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from support.cameras import Lens, looking_at_origin, to_world
from support.field import Field
from support.views import Views

ORBIT_FRAMES = 60
FRAMES_PER_SECOND = 20
ORBIT_SIDE = 640  # at most
POINTS_AT_A_TIME = 1 << 18


@torch.no_grad()
def render(field: Field, lens: Lens, pose: Tensor, background: Tensor, rays: int) -> tuple[Tensor, Tensor]:
    """The picture [H, W, 3], and the distance [H, W], which is NaN where there is little to see."""
    parts = []
    for directions in lens.directions(background.device).split(rays):
        seen = field.eval()(*to_world(pose.to(background.device), directions))
        distance = (seen.depth / seen.opacity).where(seen.opacity > 0.5, torch.nan)
        parts.append(torch.cat([seen.color + (1 - seen.opacity[:, None]) * background, distance[:, None]], 1))
    both = torch.cat(parts).view(lens.height, lens.width, 4).cpu()
    return both[..., :3].clamp(0, 1), both[..., 3]


def shaded(distance: Tensor) -> Tensor:
    """Near is bright, and nothing is black."""
    known = distance.flatten()[:: distance.numel() // 10**6 + 1]
    near, far = (1 / known).nanquantile(torch.tensor([0.99, 0.01]))
    colors = colormaps["magma"]((0.15 + 0.85 * (1 / distance - far) / (near - far)).numpy())
    return torch.from_numpy(colors[..., :3])


def as_image(colors: Tensor) -> Image.Image:
    return Image.fromarray((255 * colors).round().byte().numpy())


def orbit_poses(poses: Tensor, count: int) -> Tensor:
    """A circle around the subject, or where the cameras stand on one side of it, a circle among them."""
    positions, up = poses[:, :, 3], functional.normalize(poses[:, :, 1].mean(0), dim=0)
    outward = functional.normalize(positions, dim=1)
    axis = functional.normalize(outward.mean(0), dim=0) if outward.mean(0).norm() > 0.5 else up
    height = (outward @ axis).median()
    across = torch.linalg.svd(axis[None]).Vh[1:]
    angles = 2 * math.pi / count * torch.arange(count)
    circle = torch.stack([angles.cos(), angles.sin()], 1) @ across
    return looking_at_origin(
        positions.norm(dim=1).median() * (height * axis + (1 - height**2).sqrt() * circle), up
    )


def write_orbit(path: Path, field: Field, scene: Views, background: Tensor, rays: int) -> None:
    """A GIF, or any video that ffmpeg writes."""
    first = scene.views[0].lens
    shrink = min(ORBIT_SIDE / max(first.width, first.height), 1)
    width, height = (2 * math.ceil(shrink * side / 2) for side in (first.width, first.height))
    lens = Lens(width, height, shrink * first.fl_x, shrink * first.fl_y, width / 2, height / 2)
    poses = orbit_poses(torch.stack([view.pose for view in scene.views]), ORBIT_FRAMES)
    frames = [as_image(render(field, lens, pose, background, rays)[0]) for pose in poses]
    if path.suffix.lower() == ".gif":
        frames[0].save(
            path, save_all=True, append_images=frames[1:], duration=1000 // FRAMES_PER_SECOND, loop=0
        )
        return
    source = f"-f rawvideo -pix_fmt rgb24 -s {width}x{height} -r {FRAMES_PER_SECOND} -i -".split()
    command = ["ffmpeg", "-y", "-loglevel", "error", *source, "-pix_fmt", "yuv420p", str(path.absolute())]
    subprocess.run(command, input=b"".join(frame.tobytes() for frame in frames), check=True)


@torch.no_grad()
def write_mesh(path: Path, field: Field, scene: Views, side: int) -> None:
    """The surface of the subject, coloured as seen head-on, in the scene file's coordinates."""
    # Training needs neither of these.
    from plyfile import PlyData, PlyElement
    from skimage.measure import marching_cubes

    reach = min(field.settings.aabb_scale, 2) / 2
    axis = torch.linspace(-reach, reach, side, device=field.grid.aabb.device)
    densities = [
        field.density(points) * field.is_occupied(points)
        for points in torch.cartesian_prod(axis, axis, axis).split(POINTS_AT_A_TIME)
    ]
    # Where a tenth of the light is lost within a hundredth of the subject. Logarithms interpolate better.
    level = math.log1p(10)
    volume = torch.cat(densities).log1p().view(side, side, side).cpu().numpy()
    if not volume.min() < level < volume.max():
        raise ValueError("the field has no surface yet")
    corners, faces, normals, _ = marching_cubes(volume, level, gradient_direction="ascent")
    points = axis.new_tensor(corners.copy()) * (2 * reach / (side - 1)) - reach
    inward = -axis.new_tensor(normals.copy())
    parts = zip(points.split(POINTS_AT_A_TIME), inward.split(POINTS_AT_A_TIME), strict=True)
    colors = torch.cat([field.density_and_color(*part)[1] for part in parts]).cpu()

    in_file = (points.cpu().double() - torch.tensor(scene.shift, dtype=torch.float64)) / scene.scale
    columns = [*in_file.float().numpy().T, *(255 * colors).round().byte().numpy().T]
    vertices = np.rec.fromarrays(columns, formats="f4,f4,f4,u1,u1,u1", names="x,y,z,red,green,blue")
    triangles = np.ascontiguousarray(faces, np.int32).view([("vertex_indices", np.int32, 3)])[:, 0]
    PlyData([PlyElement.describe(vertices, "vertex"), PlyElement.describe(triangles, "face")]).write(
        str(path)
    )


class _InFileUnits(nn.Module):
    shift: Tensor

    def __init__(self, field: Field, scene: Views) -> None:
        super().__init__()
        self.field, self.scale = field, scene.scale
        self.register_buffer("shift", field.grid.aabb.new_tensor(scene.shift))

    def forward(self, points: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        points = self.scale * points + self.shift
        density, color = self.field.density_and_color(points, directions)
        return self.scale * density * self.field.is_occupied(points), color


def write_model(path: Path, field: Field, scene: Views) -> None:
    """From points and unit directions [N, 3], in the scene file's coordinates, to densities and colours."""
    examples = tuple(torch.rand(8, 3, device=field.grid.aabb.device) for _ in range(2))
    count = torch.export.Dim("count")
    program = torch.export.export(
        _InFileUnits(field, scene).eval(), examples, dynamic_shapes=[{0: count}] * 2
    )
    with path.open("wb") as file:
        torch.export.save(program, file)
