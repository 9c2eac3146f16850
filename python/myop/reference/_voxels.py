import torch
from torch import Tensor


def voxelize(
    points: Tensor,
    voxel_size: list[float],
    bounds: list[float],
    offsets: Tensor | None = None,
    max_voxels: int | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    xyz = points[:, :3].detach().to(torch.promote_types(points.dtype, torch.float32))
    cells = ((xyz - xyz.new_tensor(bounds[:3])) / xyz.new_tensor(voxel_size)).floor()
    grid = [round((bounds[axis + 3] - bounds[axis]) / voxel_size[axis]) for axis in range(3)]
    inside = ((cells >= 0) & (cells.double() < cells.new_tensor(grid, dtype=torch.float64))).all(1).tolist()
    rows = cells.nan_to_num(0, 0, 0).flip(1).tolist()
    ends = [0, len(points)] if offsets is None else offsets.tolist()

    members: dict[tuple[int, ...], list[int]] = {}
    for cloud in range(len(ends) - 1):
        own: dict[tuple[int, ...], list[int]] = {}
        for point in range(ends[cloud], ends[cloud + 1]):
            if inside[point]:
                own.setdefault((cloud, *map(int, rows[point])), []).append(point)
        members.update(list(own.items())[:max_voxels])

    counts = torch.tensor([0, *map(len, members.values())])
    order = torch.tensor([point for group in members.values() for point in group], dtype=torch.int64)
    point_voxel = torch.full((len(points),), -1)
    point_voxel[order] = torch.repeat_interleave(counts[1:])
    indices = torch.tensor(list(members), dtype=torch.int32).view(-1, 4)
    device = points.device
    return indices.to(device), point_voxel.to(device), order.to(device), counts.cumsum(0).to(device)


def reduce_by_segment(rows: Tensor, segments: Tensor, count: int, reduce: str) -> Tensor:
    """Row i belongs to ``segments[i]``."""
    zeros = rows.new_zeros(count, rows.shape[1])
    if reduce in ("sum", "mean"):
        sizes = torch.bincount(segments, minlength=count).clamp(min=1)[:, None]
        return zeros.index_add(0, segments, rows) / (sizes if reduce == "mean" else 1)
    spread = segments[:, None].expand_as(rows)
    best = zeros.scatter_reduce(0, spread, rows.detach(), f"a{reduce}", include_self=False)
    positions = torch.arange(len(rows), device=rows.device)[:, None]
    candidates = torch.where((rows == best[segments]) | rows.isnan(), positions, len(rows))
    firsts = torch.full_like(zeros, len(rows), dtype=torch.int64).scatter_reduce(
        0, spread, candidates, "amin"
    )
    return torch.cat([rows, rows.new_zeros(1, rows.shape[1])]).gather(0, firsts)


def segment_reduce(values: Tensor, offsets: Tensor, reduce: str, order: Tensor | None = None) -> Tensor:
    rows = values if order is None else values[order]
    return reduce_by_segment(rows, torch.repeat_interleave(offsets.diff().long()), len(offsets) - 1, reduce)


def segment_pad(values: Tensor, offsets: Tensor, size: int, order: Tensor | None = None) -> Tensor:
    rows = values if order is None else values[order]
    positions = offsets[:-1, None] + torch.arange(size, device=offsets.device)
    with_zeros = torch.cat([rows, rows.new_zeros(1, rows.shape[1])])
    return with_zeros[torch.where(positions < offsets[1:, None], positions, len(rows))]
