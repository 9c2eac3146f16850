import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from myop._interpolate import hash_encode
from myop._library import operator
from myop._render import march_rays

_hash_rows = operator("_hash_rows")

Box = Tensor | Sequence[float]


class _InBox(nn.Module):
    """Holds ``aabb``, which stays as it is when the module's type is changed, as by ``half()``."""

    aabb: Tensor

    def __init__(self, aabb: Box, device: torch.device | str | int | None) -> None:
        super().__init__()
        box = torch.as_tensor(aabb, dtype=torch.float32, device="cpu").detach().flatten()
        if len(box) != 6 or not (box.isfinite().all() and (box[:3] < box[3:]).all()):
            raise ValueError(
                f"aabb must be three finite minima and then three greater maxima, got {box.tolist()}"
            )
        self._first_box = tuple(box.tolist())
        self.register_buffer("aabb", torch.empty(6, dtype=torch.float32, device=device))

    def reset_parameters(self) -> None:
        self.aabb.copy_(torch.tensor(self._first_box, device="cpu"))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "_InBox":
        def keep_buffers_precise(tensor: Tensor) -> Tensor:
            changed = fn(tensor)
            is_buffer = any(tensor is buffer for buffer in self._buffers.values())
            return tensor.to(changed.device) if is_buffer and changed.dtype != tensor.dtype else changed

        return super()._apply(keep_buffers_precise, recurse)  # type: ignore[no-untyped-call]


class HashGrid(_InBox):
    """:func:`myop.hash_encode` with its table, for points ``[..., 3]`` in the box ``aabb``.

    ``load_state_dict`` also takes the state of a ``tinycudann.Encoding`` with the same settings.
    """

    def __init__(
        self,
        levels: int = 16,
        features_per_level: int = 2,
        log2_table_size: int = 19,
        base_resolution: int = 16,
        per_level_scale: float = 2.0,
        aabb: Box = (0.0, 0.0, 0.0, 1.0, 1.0, 1.0),
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(aabb, device)
        if features_per_level < 1:
            raise ValueError(f"features_per_level must be positive, got {features_per_level}")
        # In a tuple, torch.compile takes the scale for a constant, and traces only once.
        self._layout = (int(levels), int(log2_table_size), int(base_resolution), float(per_level_scale))
        try:
            rows = _hash_rows(levels, log2_table_size, base_resolution, per_level_scale)
        except RuntimeError as error:
            raise ValueError(str(error).removeprefix("myop::hash_encode: ")) from None
        self.out_features = levels * features_per_level
        self.table = nn.Parameter(torch.empty(rows, features_per_level, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.uniform_(self.table, -1e-4, 1e-4)

    def forward(self, points: Tensor) -> Tensor:
        """Gives ``[..., out_features]``. Points outside the box are moved onto it."""
        if points.dim() == 0 or points.size(-1) != 3:
            raise ValueError(f"points must be [..., 3], got {list(points.shape)}")
        unit = (points - self.aabb[:3]) / (self.aabb[3:] - self.aabb[:3])
        levels, log2_table_size, base_resolution, per_level_scale = self._layout
        encoded = hash_encode(
            self.table, unit.reshape(-1, 3), levels, log2_table_size, base_resolution, per_level_scale
        )
        return encoded.view(list(points.shape[:-1]) + [self.out_features])  # noqa: RUF005 (for TorchScript)

    def extra_repr(self) -> str:
        names = ("levels", "log2_table_size", "base_resolution", "per_level_scale")
        settings = [f"{name}={value}" for name, value in zip(names, self._layout, strict=True)]
        return ", ".join([*settings, f"features_per_level={self.table.shape[1]}"])

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: object) -> None:
        # load_state_dict hands each module a copy of its part of the state.
        if f"{prefix}params" in state_dict and f"{prefix}table" not in state_dict:
            flat = state_dict.pop(f"{prefix}params")
            fits = flat.numel() == self.table.numel()
            state_dict[f"{prefix}table"] = flat.view(self.table.shape) if fits else flat
            state_dict.setdefault(f"{prefix}aabb", self.aabb)
        super()._load_from_state_dict(state_dict, prefix, *args)


class OccupancyGrid(_InBox):
    """A running estimate of where a field has density, for :func:`myop.march_rays` (Müller et al. 2022).

    Cascade k covers ``aabb`` scaled by 2^k about its centre. A cell is occupied until an update looks at it.
    """

    density: Tensor  # [K, X, Y, Z]; negative in the cells that have been excluded
    occupancy: Tensor

    def __init__(
        self,
        aabb: Box,
        resolution: int | Sequence[int] = 128,
        cascades: int = 1,
        device: torch.device | str | int | None = None,
    ) -> None:
        super().__init__(aabb, device)
        sides = list(resolution) if isinstance(resolution, Sequence) else [resolution] * 3
        if len(sides) != 3 or min(sides) < 1:
            raise ValueError(f"resolution must be one positive number or three, got {resolution}")
        if not 1 <= cascades <= 64:
            raise ValueError(f"cascades must be from 1 to 64, got {cascades}")
        self.register_buffer("density", torch.empty(cascades, *sides, dtype=torch.float32, device=device))
        self.register_buffer("occupancy", torch.empty_like(self.density, dtype=torch.bool))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Forgets every update and exclusion."""
        super().reset_parameters()
        self.density.zero_()
        self.occupancy.fill_(True)

    def forward(
        self,
        origins: Tensor,
        directions: Tensor,
        step: float,
        near: float = 0.0,
        far: float = math.inf,
        cone_angle: float = 0.0,
        jitter: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """:func:`myop.march_rays` through this grid."""
        return march_rays(origins, directions, self.occupancy, self.aabb, step, near, far, cone_angle, jitter)

    @torch.no_grad()
    def update(
        self,
        density_at: Callable[[Tensor], Tensor],
        threshold: float,
        decay: float = 0.95,
        fraction: float = 1.0,
        chunk: int = 2**20,
    ) -> None:
        """Looks at a random point in some of the cells, and then decides again which are occupied.

        Args:
            density_at: From points ``[N, 3]`` to N densities. A NaN counts as 0.
            threshold: Cells with a greater estimate are occupied, and so are those above the mean estimate.
            decay: A cell's estimate becomes this times itself, or the density found if that is more.
            fraction: Of the cells, to look at. Occupied cells get up to as many looks again.
            chunk: The most points in one call of ``density_at``.
        """
        if not (threshold >= 0 and 0 <= decay <= 1 and 0 < fraction <= 1 and chunk >= 1):
            raise ValueError(
                "update needs threshold >= 0, decay in [0, 1], fraction in (0, 1] and chunk >= 1, "
                f"got {threshold}, {decay}, {fraction} and {chunk}"
            )
        allowed = self.density >= 0
        looks = fraction * allowed.sum() / self.occupancy.sum().clamp(min=1)
        chosen = allowed & (torch.rand_like(self.density) < fraction + looks * self.occupancy)
        unknown = self.occupancy & (self.density == 0) & ~chosen
        cells = chosen.flatten().nonzero()[:, 0]
        found = self._evaluate(lambda part: density_at(self._locate(part, random=True)[0]), cells, chunk)
        estimates = self.density.view(-1)
        estimates[cells] = torch.maximum(decay * estimates[cells], found.float().nan_to_num(0))
        mean = self.density.clamp(min=0).sum(dtype=torch.float64) / allowed.sum().clamp(min=1)
        # A field that is alike everywhere, as a new one may be, must keep its samples to learn from.
        self.occupancy.copy_(
            unknown | (self.density > threshold) | ((self.density >= mean.float()) & (mean > 0))
        )

    @torch.no_grad()
    def exclude(self, unwanted: Callable[[Tensor, Tensor], Tensor], chunk: int = 2**20) -> None:
        """Empties for good the cells that no camera sees, say.

        ``unwanted`` takes the cells' centres ``[N, 3]`` and the radii ``[N]`` of the spheres around them, and
        returns N bools.
        """
        cells = torch.arange(self.density.numel(), device=self.density.device)
        chosen = self._evaluate(lambda part: unwanted(*self._locate(part, random=False)), cells, chunk)
        self.density.masked_fill_(chosen.view_as(self.density), -1)
        self.occupancy &= self.density >= 0

    @staticmethod
    def _evaluate(function: Callable[[Tensor], Tensor], cells: Tensor, chunk: int) -> Tensor:
        results = [function(part) for part in cells.split(chunk)]
        for result, part in zip(results, cells.split(chunk), strict=True):
            if result.numel() != len(part):
                raise ValueError(
                    f"expected one value for each of {len(part)} points, got {list(result.shape)}"
                )
        return torch.cat([result.reshape(-1) for result in results])

    def _locate(self, cells: Tensor, random: bool) -> tuple[Tensor, Tensor]:
        """A point in each of the cells, and the radius of the cell."""
        sides = self.density.shape[1:]
        cascade = cells // math.prod(sides)
        index = torch.stack([cells // math.prod(sides[a + 1 :]) % sides[a] for a in range(3)], 1)
        within = torch.rand_like(index, dtype=torch.float32) if random else 0.5
        extent = (self.aabb[3:] - self.aabb[:3]) * 2.0 ** cascade[:, None]
        cell_size = extent / extent.new_tensor(sides)
        corner = (self.aabb[:3] + self.aabb[3:] - extent) / 2
        return corner + (index + within) * cell_size, cell_size.norm(dim=1) / 2
