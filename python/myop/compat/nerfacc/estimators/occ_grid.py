"""Sampling through an occupancy grid, with nerfacc's state and its rule for updates."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

import myop
from myop.compat.nerfacc.estimators.base import AbstractEstimator
from myop.compat.nerfacc.grid import _march, _nested_boxes
from myop.compat.nerfacc.volrend import _alphas

AtSamples = Callable[[Tensor, Tensor, Tensor], Tensor]


class OccGridEstimator(AbstractEstimator):
    DIM = 3

    resolution: Tensor
    aabbs: Tensor
    occs: Tensor  # flat; -1 in a cell that no camera sees
    binaries: Tensor

    def __init__(
        self,
        roi_aabb: Sequence[float] | Tensor,
        resolution: int | Sequence[int] | Tensor = 128,
        levels: int = 1,
        **kwargs: object,
    ) -> None:
        super().__init__()
        if "contraction_type" in kwargs:
            raise ValueError("myop's drop-in is for nerfacc 0.5, which has no contraction_type")
        box = torch.as_tensor(roi_aabb, dtype=torch.float32).detach()
        sides = torch.as_tensor(resolution, dtype=torch.int32)
        if box.shape != (6,) or sides.shape not in ((), (3,)) or sides.min() < 1 or levels < 1:
            raise ValueError(
                "OccGridEstimator needs a box of six numbers, one positive resolution or three, and a level, "
                f"got {box.tolist()}, {sides.tolist()} and {levels}"
            )
        self.register_buffer("resolution", sides.expand(3).clone())
        self.register_buffer("aabbs", _nested_boxes(box, levels))
        self.levels, self.cells_per_lvl = levels, int(self.resolution.prod())
        self.register_buffer("occs", torch.zeros(levels * self.cells_per_lvl))
        self.register_buffer("binaries", torch.zeros(levels, *self.resolution.tolist(), dtype=torch.bool))

    @property
    def grid_indices(self) -> Tensor:
        return torch.arange(self.cells_per_lvl, device=self.occs.device)

    @property
    def grid_coords(self) -> Tensor:
        return self._coordinates(self.grid_indices)

    @torch.no_grad()
    def sampling(
        self,
        rays_o: Tensor,
        rays_d: Tensor,
        sigma_fn: AtSamples | None = None,
        alpha_fn: AtSamples | None = None,
        near_plane: float = 0.0,
        far_plane: float = 1e10,
        t_min: Tensor | None = None,
        t_max: Tensor | None = None,
        render_step_size: float = 1e-3,
        early_stop_eps: float = 1e-4,
        alpha_thre: float = 0.0,
        stratified: bool = False,
        cone_angle: float = 0.0,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Each sample's ray, start and end. Given a field, it leaves out those that are hidden or faint."""
        near, far = (rays_o.new_full([len(rays_o)], t, dtype=torch.float32) for t in (near_plane, far_plane))
        near = near if t_min is None else near.clamp(min=t_min)
        far = far if t_max is None else far.clamp(max=t_max)
        if stratified:
            near = near.add(torch.rand_like(near), alpha=render_step_size)
        t_starts, t_ends, rays, offsets = _march(
            rays_o, rays_d, self.binaries, self.aabbs, near, far, render_step_size, cone_angle
        )
        field = alpha_fn if sigma_fn is None else sigma_fn
        if field is None or len(rays) == 0 or max(alpha_thre, early_stop_eps) <= 0:
            return rays, t_starts, t_ends

        found = field(t_starts, t_ends, rays)
        if found.shape != rays.shape:
            raise ValueError(
                f"the field must give {list(rays.shape)} sigmas or alphas, got {list(found.shape)}"
            )
        alphas = found if sigma_fn is None else _alphas(t_starts, t_ends, found)
        visible = myop.alpha_weights(alphas, offsets)[1] >= early_stop_eps
        if alpha_thre > 0:
            visible &= alphas >= self.occs.mean().clamp(max=alpha_thre)
        kept = visible.nonzero()[:, 0]
        return rays[kept], t_starts[kept], t_ends[kept]

    def update_every_n_steps(
        self,
        step: int,
        occ_eval_fn: Callable[[Tensor], Tensor],
        occ_thre: float = 1e-2,
        ema_decay: float = 0.95,
        warmup_steps: int = 256,
        n: int = 16,
    ) -> None:
        if not self.training:
            raise RuntimeError("update_every_n_steps is for training. In eval mode, call _update.")
        if step % n == 0:
            self._update(step, occ_eval_fn, occ_thre, ema_decay, warmup_steps)

    @torch.no_grad()
    def mark_invisible_cells(
        self, K: Tensor, c2w: Tensor, width: int, height: int, near_plane: float = 0.0, chunk: int = 32**3
    ) -> None:
        """Empties for good the cells that no camera sees, or that one sees before ``near_plane``."""
        projections, positions = K @ c2w[:, :3, :3].mT, c2w[:, None, :3, 3]
        for estimates, aabb in zip(self.occs.view(self.levels, -1), self.aabbs, strict=True):
            for cells in (estimates >= 0).nonzero()[:, 0].split(chunk):
                points = aabb[:3].lerp(aabb[3:], self._coordinates(cells) / (self.resolution - 1))
                x, y, depth = ((points - positions) @ projections.mT).unbind(2)
                in_view = (x >= 0) & (x < width * depth) & (y >= 0) & (y < height * depth)
                usable = in_view.any(0) & ~(in_view & (depth < near_plane)).any(0)
                estimates[cells] = usable.to(estimates.dtype) - 1

    @torch.no_grad()
    def _update(
        self,
        step: int,
        occ_eval_fn: Callable[[Tensor], Tensor],
        occ_thre: float = 1e-2,
        ema_decay: float = 0.95,
        warmup_steps: int = 256,
    ) -> None:
        for level, estimates in enumerate(self.occs.view(self.levels, -1)):
            cells = self.grid_indices if step < warmup_steps else self._some_cells(level)
            cells = cells[estimates[cells] >= 0]
            corners = self._coordinates(cells).float()
            low, high = self.aabbs[level].view(2, 3)
            found = occ_eval_fn(low.lerp(high, (corners + torch.rand_like(corners)) / self.resolution))
            estimates[cells] = (ema_decay * estimates[cells]).maximum(found.reshape(len(cells)))
        mean = self.occs.clamp(min=0).sum() / (self.occs >= 0).sum()
        self.binaries = (self.occs > mean.clamp(max=occ_thre)).view_as(self.binaries)

    def _some_cells(self, level: int) -> Tensor:
        """A quarter as many as there are, at random, and up to as many of the occupied ones."""
        count, device = self.cells_per_lvl // 4, self.occs.device
        occupied = self.binaries[level].flatten().nonzero()[:, 0]
        if len(occupied) > count:
            occupied = occupied[torch.randint(len(occupied), [count], device=device)]
        return torch.cat([torch.randint(self.cells_per_lvl, [count], device=device), occupied])

    def _coordinates(self, cells: Tensor) -> Tensor:
        _, _, y, z = self.binaries.shape
        return torch.stack([cells // (y * z), cells // z % y, cells % z], 1)
