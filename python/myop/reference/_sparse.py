"""The plans that these return are empty, and those that they are given go unread."""

import itertools

import torch
from torch import Tensor

from myop.reference._voxels import reduce_by_segment


def _per_axis(sizes: list[int] | None, default: int, indices: Tensor) -> Tensor:
    return torch.tensor(sizes or [default], device=indices.device).expand(indices.shape[1] - 1)


def _taps(kernel: Tensor) -> Tensor:
    return kernel.new_tensor(list(itertools.product(*map(range, kernel.tolist()))))


def _keys(batch: Tensor, at: Tensor, shape: Tensor) -> Tensor:
    """Of sites ``[N, taps, D]``, with -1 for those off the grid and for padding."""
    keys = batch.long()[:, None]
    for axis, size in enumerate(shape):
        keys = keys * size + at[..., axis]
    return torch.where(((at >= 0) & (at < shape)).all(2) & (batch[:, None] >= 0), keys, -1)


def _table(wanted: Tensor, keys: Tensor, batch: Tensor) -> Tensor:
    """The lowest row of ``keys`` that equals each wanted one."""
    ordered, rows = torch.cat([keys, keys.new_tensor([2**63 - 1])]).sort(stable=True)
    places = torch.searchsorted(ordered, wanted.contiguous())
    table = torch.where((wanted >= 0) & (ordered[places] == wanted), rows[places], -1)
    return table.masked_fill(batch[:, None] < 0, -2).int()


def submanifold_map(
    indices: Tensor,
    shape: list[int],
    batch_size: int,
    kernel_size: list[int],
    dilation: list[int] | None = None,
    training: bool = True,
) -> tuple[Tensor, Tensor]:
    kernel, batch = _per_axis(kernel_size, 1, indices), indices[:, 0]
    offsets = (_taps(kernel) - kernel // 2) * _per_axis(dilation, 1, indices)
    wanted = _keys(batch, indices[:, None, 1:] + offsets, kernel.new_tensor(shape))
    centre = len(offsets) // 2
    neighbors = _table(wanted, wanted[:, centre], batch)
    neighbors[:, centre] = torch.where(batch < 0, -2, torch.arange(len(batch), device=batch.device))
    return neighbors, neighbors.new_empty(0)


def strided_map(
    indices: Tensor,
    shape: list[int],
    batch_size: int,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int] | None = None,
    dilation: list[int] | None = None,
    output_padding: list[int] | None = None,
    transposed: bool = False,
    training: bool = True,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    kernel, step = _per_axis(kernel_size, 1, indices), _per_axis(stride, 1, indices)
    margin, gap = _per_axis(padding, 0, indices), _per_axis(dilation, 1, indices)
    shifts = _taps(kernel) * gap - margin

    def finer(sites: Tensor) -> Tensor:
        return sites[:, None, 1:] * step + shifts

    def coarser(sites: Tensor) -> Tensor:
        moved = sites[:, None, 1:] - shifts
        return torch.where(moved % step == 0, moved // step, -1)

    size, loss = kernel.new_tensor(shape), (kernel - 1) * gap - 2 * margin
    if transposed:
        out_size = (size - 1) * step + loss + _per_axis(output_padding, 0, indices) + 1
    else:
        out_size = (size - loss - 1) // step + 1
    ahead, back = (finer, coarser) if transposed else (coarser, finer)
    batch = indices[:, 0]
    reached = _keys(batch, ahead(indices), out_size)
    out_keys = reached[reached >= 0].unique()
    out_indices = torch.stack(torch.unravel_index(out_keys, [max(batch_size, 1), *out_size.tolist()]), 1)
    own_keys = _keys(batch, indices[:, None, 1:], size)[:, 0]
    neighbors = _table(_keys(out_indices[:, 0], back(out_indices), size), own_keys, out_indices[:, 0])
    return out_indices.int(), neighbors, _table(reached, out_keys, batch), neighbors.new_empty(0)


def padded_strided_map(
    indices: Tensor,
    shape: list[int],
    batch_size: int,
    capacity: int,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int] | None = None,
    dilation: list[int] | None = None,
    output_padding: list[int] | None = None,
    transposed: bool = False,
    training: bool = True,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    sites, neighbors, reverse, plan = strided_map(
        indices, shape, batch_size, kernel_size, stride, padding, dilation, output_padding, transposed
    )
    spare = capacity - len(sites)
    sites = torch.cat([sites, sites.new_tensor([-1] + [0] * len(shape)).expand(spare, -1)])
    return sites, torch.nn.functional.pad(neighbors, (0, 0, 0, spare), value=-2), reverse, plan


def sparse_conv(
    features: Tensor,
    weight: Tensor,
    neighbors: Tensor,
    reverse: Tensor | None,
    plan: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    groups: int = 1,
    inverse: bool = False,
    relu: bool = False,
) -> Tensor:
    table = reverse if inverse and reverse is not None else neighbors
    filters = weight.flatten(1, -2).unflatten(0, (groups, -1))
    out = features.new_zeros(len(table), len(weight))
    for tap, sources in enumerate(table.unbind(1)):
        rows = (sources >= 0).nonzero()[:, 0]
        gathered = features[sources[rows]].unflatten(1, (groups, -1))
        out = out.index_add(0, rows, torch.einsum("ngi,goi->ngo", gathered, filters[:, :, tap]).flatten(1))
    for term in (bias, residual):
        out = out if term is None else out + term
    return (out.relu() if relu else out).masked_fill(table[:, :1] == -2, 0)


def sparse_pool(features: Tensor, neighbors: Tensor, reduce: str) -> Tensor:
    present = neighbors >= 0
    return reduce_by_segment(features[neighbors[present]], present.nonzero()[:, 0], len(neighbors), reduce)
