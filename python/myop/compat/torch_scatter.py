"""The interface of rusty1s/pytorch_scatter 2.1.

Segments run on :func:`myop.segment_reduce`, and scatters on torch's own kernels. An empty group gives 0, and the
first of equal maxima takes the gradient.
"""

import math

import torch
from torch import Tensor

from myop._voxels import segment_reduce
from myop.compat._install import refuse_the_rest

__version__ = "2.1.2"
__all__ = [
    "gather_coo",
    "gather_csr",
    "scatter",
    "scatter_add",
    "scatter_max",
    "scatter_mean",
    "scatter_min",
    "scatter_mul",
    "scatter_softmax",
    "scatter_sum",
    "segment_coo",
    "segment_csr",
]
__getattr__ = refuse_the_rest("torch_scatter")


def _spread(index: Tensor, src: Tensor, dim: int) -> Tensor:
    """A flat index lies along ``dim``, and any other on the leading axes."""
    sizes = [1] * (dim % src.dim()) + [len(index)] if index.dim() == 1 else list(index.shape)
    return index.long().view(sizes + [1] * (src.dim() - len(sizes))).expand_as(src)


def _start(src: Tensor, index: Tensor, dim: int, dim_size: int | None, value: float) -> Tensor:
    sizes = list(src.shape)
    sizes[dim] = dim_size if dim_size is not None else int(index.max()) + 1 if index.numel() else 0
    return src.new_full(sizes, value)


def scatter_sum(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    out = _start(src, index, dim, dim_size, 0) if out is None else out
    return out.scatter_add_(dim, _spread(index, src, dim), src)


scatter_add = scatter_sum


def scatter_mul(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    out = _start(src, index, dim, dim_size, 1) if out is None else out
    return out.scatter_reduce_(dim, _spread(index, src, dim), src, "prod")


def scatter_mean(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """Integers are rounded down. What ``out`` holds joins the sum, but not the count."""
    # In 16 bits a sum would stop growing after some hundreds of terms.
    wide = torch.promote_types(src.dtype, torch.float32) if src.is_floating_point() else src.dtype
    sums = scatter_sum(src.to(wide), index, dim, None if out is None else out.to(wide, copy=True), dim_size)
    along = min(dim % src.dim(), index.dim() - 1)
    counts = scatter_sum(torch.ones_like(index), index, along, None, sums.shape[dim]).clamp(min=1)
    means = sums.div(_spread(counts, sums, dim), rounding_mode=None if src.is_floating_point() else "floor")
    return means.to(src.dtype) if out is None else out.copy_(means)


def _scatter_extreme(
    src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | None, reduce: str
) -> tuple[Tensor, Tensor]:
    start = _start(src, index, dim, dim_size, 0) if out is None else out
    spread, length = _spread(index, src, dim), src.shape[dim]
    best = start.detach().scatter_reduce(dim, spread, src.detach(), reduce, include_self=out is not None)
    positions = _spread(torch.arange(length, device=src.device), src, dim)
    candidates = positions.where((src == best.gather(dim, spread)) | src.isnan(), length)
    chosen = torch.full_like(best, length, dtype=torch.int64).scatter_reduce_(dim, spread, candidates, "amin")
    padded = torch.cat([src, _start(src, index, dim, 1, 0)], dim)
    values = padded.gather(dim, chosen).where(chosen < length, start)
    return values if out is None else out.copy_(values), chosen


def scatter_max(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """The maxima, and their positions along ``dim``. That of an empty group is the length of ``dim``."""
    return _scatter_extreme(src, index, dim, out, dim_size, "amax")


def scatter_min(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    return _scatter_extreme(src, index, dim, out, dim_size, "amin")


def scatter(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    if reduce in ("max", "min"):
        return _scatter_extreme(src, index, dim, out, dim_size, f"a{reduce}")[0]
    functions = {"sum": scatter_sum, "add": scatter_sum, "mul": scatter_mul, "mean": scatter_mean}
    if reduce not in functions:
        raise ValueError(f'reduce must be "sum", "add", "mul", "mean", "max" or "min", got "{reduce}"')
    return functions[reduce](src, index, dim, out, dim_size)


def scatter_softmax(src: Tensor, index: Tensor, dim: int = -1, dim_size: int | None = None) -> Tensor:
    spread = _spread(index, src, dim)
    peaks = _start(src, index, dim, dim_size, -math.inf).scatter_reduce_(dim, spread, src.detach(), "amax")
    powers = (src - peaks.gather(dim, spread)).exp()
    return powers / scatter_sum(powers, index, dim, None, peaks.shape[dim]).gather(dim, spread)


def segment_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None, reduce: str = "sum"
) -> Tensor:
    return scatter(src, index, index.dim() - 1, out, dim_size, reduce)


def gather_coo(src: Tensor, index: Tensor, out: Tensor | None = None) -> Tensor:
    dim = index.dim() - 1
    shape = [*src.shape[:dim], index.shape[-1], *src.shape[dim + 1 :]]
    gathered = src.gather(dim, _spread(index, src.new_empty(()).expand(shape), dim))
    return gathered if out is None else out.copy_(gathered)


def _groups(indptr: Tensor, length: int) -> Tensor:
    """Each position's segment counted from 1, with 0 before the first and their number plus 1 after the last."""
    positions = torch.arange(length, device=indptr.device).expand(*indptr.shape[:-1], -1)
    return torch.searchsorted(indptr.contiguous(), positions.contiguous(), right=True)


def segment_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None, reduce: str = "sum") -> Tensor:
    """Along the last axis of ``indptr``, which need not start at 0 or reach the end."""
    dim, segments = indptr.dim() - 1, indptr.shape[-1] - 1
    if dim == 0 and src.is_floating_point():
        offsets = torch.cat([indptr.new_zeros(1), indptr, indptr.new_full([1], src.shape[0])])
        rows = src.reshape(src.shape[0], math.prod(src.shape[1:]))
        reduced = segment_reduce(rows, offsets, "sum" if reduce == "add" else reduce).view(
            segments + 2, *src.shape[1:]
        )
    else:
        reduced = scatter(src, _groups(indptr, src.shape[dim]), dim, None, segments + 2, reduce)
    reduced = reduced.narrow(dim, 1, segments).contiguous()
    return reduced if out is None else out.copy_(reduced)


def gather_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    length = int(indptr.max()) if out is None else out.shape[indptr.dim() - 1]
    return gather_coo(src, (_groups(indptr, length) - 1).clamp(0, indptr.shape[-1] - 2), out)
