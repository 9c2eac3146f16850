"""The pixels of the training views, as rays on the device."""

import torch
from torch import Tensor
from torch.nn import functional

from support.cameras import to_world
from support.views import View


def over(background: Tensor, pixels: Tensor) -> Tensor:
    """Colours in [0, 1] from uint8 RGBA."""
    color, alpha = (pixels / 255).split([3, 1], -1)
    return torch.lerp(background.expand_as(color), color, alpha)


class Pixels:
    def __init__(self, views: list[View], device: torch.device) -> None:
        self.colors = torch.cat([view.pixels.flatten(0, 1) for view in views]).to(device)
        self.poses = torch.stack([view.pose for view in views]).to(device)
        self.usable = None
        if any(view.mask is not None for view in views):
            masks = [
                torch.ones(v.pixels.shape[:2], dtype=torch.bool) if v.mask is None else v.mask for v in views
            ]
            self.usable = torch.cat([mask.flatten() for mask in masks]).nonzero()[:, 0].to(device)
            if len(self.usable) == 0:
                raise ValueError("the masks leave no pixel to learn from")
        # Most scenes have a single lens.
        by_lens = {lens: lens.directions(device) for lens in dict.fromkeys(view.lens for view in views)}
        self.directions = torch.cat(list(by_lens.values()))
        lens_ends = torch.tensor([len(directions) for directions in by_lens.values()]).cumsum(0)
        self.ends = torch.tensor([len(by_lens[view.lens]) for view in views]).cumsum(0).to(device)
        own_lens = [list(by_lens).index(view.lens) for view in views]
        self.to_direction = lens_ends[own_lens].to(device) - self.ends
        self.sides = torch.stack(
            [self._sides(by_lens[view.lens], pose) for view, pose in zip(views, self.poses, strict=True)]
        )

    @staticmethod
    def _sides(directions: Tensor, pose: Tensor) -> Tensor:
        """The four planes around a view, as [4, 4]: an outward unit normal and an offset."""
        low, high = directions[:, :2].aminmax(dim=0)
        axes = torch.eye(2, device=pose.device)
        in_camera = torch.cat([torch.cat([axes, high[:, None]], 1), -torch.cat([axes, low[:, None]], 1)])
        normals = functional.normalize(in_camera @ pose[:, :3].inverse(), dim=1)
        return torch.cat([normals, -normals @ pose[:, 3:]], 1)

    def sample(self, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """The origins, directions and uint8 RGBA of random pixels."""
        choices = len(self.colors if self.usable is None else self.usable)
        chosen = torch.randint(choices, (count,), device=self.colors.device)
        chosen = chosen if self.usable is None else self.usable[chosen]
        view = torch.searchsorted(self.ends, chosen, right=True)
        return *to_world(self.poses[view], self.directions[chosen + self.to_direction[view]]), self.colors[
            chosen
        ]

    def unseen(self, centres: Tensor, radii: Tensor) -> Tensor:
        """Which spheres lie outside every view."""
        planes = self.sides.transpose(0, 1).flatten(0, 1)
        distances = torch.addmm(planes[:, 3], centres, planes[:, :3].T).view(len(centres), 4, -1)
        return distances.amax(1).amin(1) > radii
