"""Where a scene lies in the world that a field is trained in, whose subject fills [-0.5, 0.5]^3."""

import dataclasses
import math
import statistics

import torch
from torch import Tensor

from support.views import Views

BACKGROUND_SCALE = 4  # the least side of the box for photographs


def _focus(poses: Tensor) -> Tensor:
    """The point nearest to all the cameras' axes. If they do not converge, one ahead or amid them."""
    positions, backs = poses[:, :, 3], torch.nn.functional.normalize(poses[:, :, 2], dim=1)
    across = torch.eye(3, dtype=poses.dtype) - backs[:, :, None] * backs[:, None]
    if torch.linalg.eigvalsh(across.mean(0))[0] > 0.01:
        focus = torch.linalg.solve(across.sum(0), (across @ positions[:, :, None]).sum(0)[:, 0])
        if ((positions - focus) * backs).sum(1).median() > 0:
            return focus
    centroid = positions.mean(0)
    return centroid - 2 * (positions - centroid).norm(dim=1).max() * backs.mean(0)


def fitted(scene: Views) -> Views:
    """With the cameras' focus at the origin, where the subject about fills a picture."""
    poses = torch.stack([view.pose for view in scene.views]).double()
    focus = _focus(poses)
    distances = (poses[:, :, 3] - focus).norm(dim=1)
    if not distances.median() > 1e-6 * poses[:, :, 3].abs().max():
        raise ValueError("its cameras all stand in one place, so no box can be fitted to them")
    zoom = statistics.median(v.lens.fl_x / min(v.lens.width, v.lens.height) for v in scene.views)
    scale = min(max(0.96 * zoom, 0.5), 4) / float(distances.median())
    # Cut-outs have no background. The box of photographs holds the cameras too.
    is_cut_out = statistics.mean(float((v.pixels[..., 3] == 0).float().mean()) for v in scene.views) > 0.05
    side = min(max(2 * scale * float(distances.max()), BACKGROUND_SCALE), 128)
    aabb_scale = 1 if is_cut_out else 2 ** math.ceil(math.log2(side))
    return dataclasses.replace(scene.moved(scale, -scale * focus), aabb_scale=aabb_scale)


def aligned(scene: Views, poses: Tensor, targets: Tensor) -> Views:
    """Scaled and shifted so that `poses` [N, 3, 4], which are some of its own, come nearest to `targets`."""
    ours, theirs = (each[:, :, 3].double().cpu() for each in (poses, targets))
    if ours.shape != theirs.shape or torch.equal(ours, theirs):
        return scene
    scale = float((theirs - theirs.mean(0)).norm() / (ours - ours.mean(0)).norm())
    return scene.moved(scale, theirs.mean(0) - scale * ours.mean(0))
