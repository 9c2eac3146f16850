"""The interface of rusty1s/pytorch_cluster 1.6. A ``batch`` names each row's cloud, in order.

Up to three dimensions run on myop's kernels, and more on torch's own, a bounded number of pairs at a time.
"""

import torch
from torch import Tensor

from myop._points import ball_query
from myop._points import knn as _knn
from myop.compat._clouds import offsets_from_counts, sample_with_repeats
from myop.compat._install import refuse_the_rest

__version__ = "1.6.3"
__all__ = ["fps", "grid_cluster", "knn", "knn_graph", "nearest", "radius", "radius_graph"]
__getattr__ = refuse_the_rest("torch_cluster")


def _rows(x: Tensor) -> Tensor:
    return x.detach().unsqueeze(-1).flatten(1)


def _in_3d(x: Tensor) -> Tensor:
    return x if x.shape[1] == 3 else torch.nn.functional.pad(x, [0, 3 - x.shape[1]])


def _batch_size(batches: list[Tensor | None], given: int | None) -> int:
    if given is not None:
        return given
    size = 1
    for batch in batches:
        if batch is not None and batch.numel() > 0:
            size = max(size, int(batch[-1]) + 1)
    return size


def _offsets(x: Tensor, batch: Tensor | None, batch_size: int) -> Tensor:
    if batch is None:
        batch = torch.zeros(len(x), dtype=torch.int64, device=x.device)
    elif len(batch) != len(x) or bool((batch.diff() < 0).any()):
        raise ValueError(f"batch must be sorted, with an entry for each of the {len(x)} rows")
    return torch.searchsorted(batch.contiguous(), torch.arange(batch_size + 1, device=x.device))


def _search_all_pairs(
    x: Tensor, y: Tensor, k: int, r: float | None, offsets: list[int], query_offsets: list[int]
) -> Tensor:
    index = torch.full([len(y), k], -1, device=x.device)
    for cloud in range(len(offsets) - 1):
        # cdist takes differences of matrix products, which in float32 would lose the nearest neighbours.
        points, end = x[offsets[cloud] : offsets[cloud + 1]].double(), query_offsets[cloud + 1]
        most, step = min(k, len(points)), 1 + (1 << 24) // (1 + len(points))
        for first in range(query_offsets[cloud], end, step):
            ranks = torch.cdist(y[first : min(first + step, end)].double(), points)
            if r is not None:
                ranks = torch.arange(len(points), device=x.device).double().where(ranks < r, float("inf"))
            best, found = ranks.topk(most, largest=False)
            index[first : first + len(found), :most] = (found + offsets[cloud]).where(best.isfinite(), -1)
    return index


def _find(x: Tensor, y: Tensor, k: int, r: float | None, offsets: Tensor, query_offsets: Tensor) -> Tensor:
    if x.shape[1] > 3:
        return _search_all_pairs(x, y, k, r, _as_list(offsets, len(x)), _as_list(query_offsets, len(y)))
    if r is None:
        return _knn(_in_3d(x), _in_3d(y), k, None, offsets, query_offsets)[1]
    return ball_query(_in_3d(x), _in_3d(y), r, k, None, offsets, query_offsets)


def _search(
    x: Tensor,
    y: Tensor,
    k: int,
    r: float | None,
    batch_x: Tensor | None,
    batch_y: Tensor | None,
    batch_size: int | None,
) -> Tensor:
    """Up to k rows of x for each of y, padded with -1: the nearest, or the first within r."""
    x, y, clouds = _rows(x), _rows(y), _batch_size([batch_x, batch_y], batch_size)
    if x.numel() == 0 or y.numel() == 0:
        return torch.full([len(y), min(k, 1)], -1, device=y.device)
    if x.shape[1] != y.shape[1]:
        raise ValueError(f"x and y must have as many dimensions, got {x.shape[1]} and {y.shape[1]}")
    if clouds > 1 and (batch_x is None) != (batch_y is None):
        raise ValueError("Several clouds need both batch_x and batch_y")
    offsets, query_offsets = _offsets(x, batch_x, clouds), _offsets(y, batch_y, clouds)
    k = min(k, int(offsets.diff().max()))
    # Callers pass a huge k for "all", so the lists grow only while some ball fills its own.
    index = _find(x, y, k if r is None else min(k, 64), r, offsets, query_offsets)
    while index.shape[1] < k and bool((index[:, -1] >= 0).any()):
        index = _find(x, y, min(k, 4 * index.shape[1]), r, offsets, query_offsets)
    return index


def _as_list(offsets: Tensor, rows: int) -> list[int]:
    starts: list[int] = offsets.long().tolist()
    if starts[0] != 0 or starts[-1] != rows:
        raise ValueError(f"The clouds must cover all {rows} rows, but span {starts[0]} to {starts[-1]}")
    return starts


def _pairs(index: Tensor) -> Tensor:
    found = (index >= 0).nonzero()
    return torch.stack([found[:, 0], index[found[:, 0], found[:, 1]]])


def _without_loops(index: Tensor) -> Tensor:
    return index.masked_fill(index == torch.arange(len(index), device=index.device)[:, None], -1)


def _edges(pairs: Tensor, flow: str) -> Tensor:
    if flow not in ["source_to_target", "target_to_source"]:
        raise ValueError(f'flow must be "source_to_target" or "target_to_source", got "{flow}"')
    return pairs.flip(0) if flow == "source_to_target" else pairs


def _directions(x: Tensor) -> Tensor:
    return torch.nn.functional.normalize(_rows(x), dim=1)


def knn(
    x: Tensor,
    y: Tensor,
    k: int,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """Pairs ``[2, E]`` of a row of y and one of its k nearest in x. ``batch_size`` counts the clouds."""
    # torch_geometric looks for that argument's name in the docstring.
    if cosine:
        x, y = _directions(x), _directions(y)
    return _pairs(_search(x, y, k, None, batch_x, batch_y, batch_size))


def knn_graph(
    x: Tensor,
    k: int,
    batch: Tensor | None = None,
    loop: bool = False,
    flow: str = "source_to_target",
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    x = _directions(x) if cosine else x
    index = _search(x, x, k if loop else k + 1, None, batch, batch, batch_size)
    return _edges(_pairs(index if loop else _without_loops(index)), flow)


def radius(
    x: Tensor,
    y: Tensor,
    r: float,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    max_num_neighbors: int = 32,
    num_workers: int = 1,
    batch_size: int | None = None,
    ignore_same_index: bool = False,
) -> Tensor:
    """Pairs ``[2, E]`` of a row of y and one of the first rows of x that are nearer than r."""
    index = _search(x, y, max_num_neighbors + int(ignore_same_index), r, batch_x, batch_y, batch_size)
    if ignore_same_index:
        index = _without_loops(index)
        index = index.masked_fill((index >= 0).cumsum(1) > max_num_neighbors, -1)
    return _pairs(index)


def radius_graph(
    x: Tensor,
    r: float,
    batch: Tensor | None = None,
    loop: bool = False,
    max_num_neighbors: int = 32,
    flow: str = "source_to_target",
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    return _edges(radius(x, x, r, batch, batch, max_num_neighbors, num_workers, batch_size, not loop), flow)


def nearest(x: Tensor, y: Tensor, batch_x: Tensor | None = None, batch_y: Tensor | None = None) -> Tensor:
    """For each row of x, the nearest of y."""
    index = _search(y, x, 1, None, batch_y, batch_x, None).squeeze(1)
    if bool((index < 0).any()):
        raise ValueError("A row of x is not finite, or y has no finite row in its cloud")
    return index


def _sample_step_by_step(src: Tensor, offsets: Tensor, sample_offsets: Tensor, count: int) -> Tensor:
    """All clouds advance together. A row that is not finite counts as taken."""
    src = src.to(torch.promote_types(src.dtype, torch.float32))
    counts, firsts, rows = (
        sample_offsets.diff(),
        offsets[:-1].long(),
        torch.arange(len(src), device=src.device),
    )
    clouds = torch.repeat_interleave(offsets.diff().long(), output_size=len(src))
    distances = src.new_full([len(src)], float("inf")).where(src.isfinite().all(1), 0.0)
    picks = rows.new_empty([count + 1])  # the last takes those of the clouds that are done
    for step in range(int(counts.max())):
        farthest = src.new_zeros([len(counts)]).scatter_reduce_(0, clouds, distances, "amax")
        candidates = rows.where(distances == farthest[clouds], len(src))
        pick = firsts.scatter_reduce(0, clouds, candidates, "amin", include_self=False)
        picks[(sample_offsets[:-1] + step).where(counts > step, count)] = pick
        distances = distances.fmin((src - src[pick[clouds]]).square().sum(1))
    return picks[:count]


def fps(
    src: Tensor,
    batch: Tensor | None = None,
    ratio: Tensor | float | None = None,
    random_start: bool = True,
    batch_size: int | None = None,
    ptr: Tensor | list[int] | None = None,
) -> Tensor:
    """``ratio`` of each cloud's rows, rounded up, or else half. ``ptr`` gives the clouds as offsets."""
    src = _rows(src)
    if ptr is None:
        offsets = _offsets(src, batch, _batch_size([batch], batch_size))
    else:
        offsets = ptr if isinstance(ptr, Tensor) else torch.tensor(ptr, device=src.device)
    sizes = offsets.diff()
    # In float32, as in the original, so that a tenth of 30 is 3.
    shares = ratio if isinstance(ratio, Tensor) else torch.tensor(0.5 if ratio is None else ratio)
    sample_offsets = offsets_from_counts((sizes.float() * shares.to(src.device, torch.float32)).ceil().long())
    order = torch.arange(len(src), device=src.device)
    if random_start:
        firsts, lengths = offsets[:-1][sizes > 0].long(), sizes[sizes > 0]
        chosen = firsts + torch.randint_like(firsts, 1 << 62) % lengths
        order[firsts] = chosen
        order[chosen] = firsts
        src = src[order]
    count = int(sample_offsets[-1])
    if src.shape[1] > 3:
        return order[_sample_step_by_step(src, offsets, sample_offsets, count)]
    return order[sample_with_repeats(_in_3d(src), count, offsets, sample_offsets)]


def grid_cluster(pos: Tensor, size: Tensor, start: Tensor | None = None, end: Tensor | None = None) -> Tensor:
    """The number of each row's cell, with the first axis innermost. The grid spans the rows unless told."""
    pos = _rows(pos)
    if size.numel() != pos.shape[1]:
        raise ValueError(f"size must have {pos.shape[1]} entries, got {size.numel()}")
    if len(pos) == 0:
        return torch.empty(0, dtype=torch.int64, device=pos.device)
    low = pos.amin(0) if start is None else start
    cells = ((pos.amax(0) if end is None else end) - low).div(size, rounding_mode="trunc").long() + 1
    strides = torch.nn.functional.pad(cells.cumprod(0)[:-1], [1, 0], value=1.0)
    return ((pos - low).div(size, rounding_mode="trunc").long() * strides).sum(1)


def graclus_cluster(
    row: Tensor, col: Tensor, weight: Tensor | None = None, num_nodes: int | None = None
) -> Tensor:
    """Here only because torch_geometric imports it."""
    raise NotImplementedError("myop's drop-in for torch_cluster has no graclus_cluster")
