"""Cameras in OpenGL's axes: x to the right, y up, and the view along -z."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class Lens:
    """In pixels, with OpenCV's radial (k) and tangential (p) distortion."""

    width: int
    height: int
    fl_x: float
    fl_y: float
    cx: float
    cy: float
    k1: float = 0
    k2: float = 0
    k3: float = 0
    k4: float = 0  # of the eighth power, as in nerfstudio
    p1: float = 0
    p2: float = 0

    def distort(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """On the plane at distance 1, with y down."""
        square = x * x + y * y
        radial = 1 + square * (self.k1 + square * (self.k2 + square * (self.k3 + square * self.k4)))
        return (
            x * radial + 2 * self.p1 * x * y + self.p2 * (square + 2 * x * x),
            y * radial + 2 * self.p2 * x * y + self.p1 * (square + 2 * y * y),
        )

    def directions(self, device: torch.device) -> Tensor:
        """Through the centre of each pixel, row by row, as [height * width, 3] with z = -1."""
        rows, columns = (torch.arange(size, device=device) + 0.5 for size in (self.height, self.width))
        seen_y, seen_x = torch.cartesian_prod((rows - self.cy) / self.fl_y, (columns - self.cx) / self.fl_x).T
        x, y = seen_x, seen_y
        for _ in range(100):
            at_x, at_y = self.distort(x, y)
            off_x, off_y = at_x - seen_x, at_y - seen_y
            if (self.fl_x * off_x).hypot(self.fl_y * off_y).max() < 0.01:
                return torch.stack([x, -y, -torch.ones_like(x)], 1)
            x, y = x - 0.8 * off_x, y - 0.8 * off_y
        raise ValueError("the lens distortion cannot be undone over the whole image")


def looking_at_origin(positions: Tensor, up: Tensor | None = None) -> Tensor:
    """Camera-to-world matrices [..., 3, 4]. By default the world's z is up."""
    back = functional.normalize(positions, dim=-1)
    up = back.new_tensor([0, 0, 1]) if up is None else up
    right = functional.normalize(torch.linalg.cross(up.expand_as(back), back), dim=-1)
    return torch.stack([right, torch.linalg.cross(back, right), back, positions], -1)


def to_world(poses: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
    """The origins and unit directions of rays, from one pose [3, 4] or one for each of directions [N, 3]."""
    rotated = functional.normalize((poses[..., :3] * directions[:, None]).sum(2), dim=1)
    return poses[..., 3].expand_as(rotated), rotated
