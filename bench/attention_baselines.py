"""Window attention in PyTorch. Whatever follows from the points alone is worked out beforehand, untimed."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import flex_attention

from bench.rows import compiled
from bench.sweeps import RADIAL_STEP, Scene

Attend = Callable[..., Tensor]


def table_entries(scene: Scene, length: int, queries: Tensor, keys: Tensor) -> Tensor:
    """[..., 3] for points whose indices broadcast together."""
    bins = scene.bins.long()
    entries = bins[queries] - bins[keys] + (length - 1) // 2
    if scene.radius is not None:
        differences = scene.radius[queries] - scene.radius[keys]
        widths = RADIAL_STEP * 2.0 ** (torch.arange(length, device=bins.device) // 2)
        edges = torch.bucketize(differences.abs(), widths.cumsum(0), right=True)
        entries[..., 2] = edges.where(differences >= 0, -edges - 1) + length // 2
    return entries.clamp(0, length - 1)


@dataclass(frozen=True)
class _Bucket:
    points: Tensor  # [W, n], in which a short window repeats its last point
    real: Tensor  # [W, n]


def _buckets(order: Tensor, offsets: Tensor) -> tuple[list[_Bucket], Tensor]:
    """Windows padded to sizes that grow by about a third, and where each point's row is among all of them."""
    sizes = offsets.diff()
    buckets = []
    low, high = 0, 1
    while low < sizes.max():
        (chosen,) = ((sizes > low) & (sizes <= high)).nonzero(as_tuple=True)
        slots = torch.arange(high, device=order.device)
        last = sizes[chosen, None] - 1
        if len(chosen):
            buckets.append(_Bucket(order[offsets[chosen, None] + slots.minimum(last)], slots <= last))
        low, high = high, math.ceil(high * 4 / 3)
    (rows,) = torch.cat([bucket.real.flatten() for bucket in buckets]).nonzero(as_tuple=True)
    return buckets, rows[torch.cat([bucket.points[bucket.real] for bucket in buckets]).argsort()]


def _over_buckets(order: Tensor, offsets: Tensor, prepare: Callable[[_Bucket], Attend]) -> Attend:
    buckets, rows = _buckets(order, offsets)
    steps = [prepare(bucket) for bucket in buckets]
    points = torch.cat([bucket.points.flatten() for bucket in buckets])
    counts = [bucket.points.numel() for bucket in buckets]

    def attend(q: Tensor, k: Tensor, v: Tensor, *tables: Tensor) -> Tensor:
        parts = zip(*(x.index_select(0, points).split(counts) for x in (q, k, v)), strict=True)
        results = [
            step(*(x.unflatten(0, bucket.points.shape).transpose(1, 2) for x in qkv), *tables)
            for step, bucket, qkv in zip(steps, buckets, parts, strict=True)
        ]
        return torch.cat([result.transpose(1, 2).flatten(0, 1) for result in results]).index_select(0, rows)

    return attend


def padded_sdpa(offsets: Tensor) -> Attend:
    def prepare(bucket: _Bucket) -> Attend:
        mask = bucket.real[:, None, None]
        return lambda q, k, v: functional.scaled_dot_product_attention(q, k, v, mask)

    return _over_buckets(torch.arange(int(offsets[-1]), device=offsets.device), offsets, prepare)


def padded_with_tables(scene: Scene, length: int) -> Attend:
    """Batched matmuls with the tables, and a gather or scatter of one number for each pair and axis."""

    def prepare(bucket: _Bucket) -> Attend:
        entries = table_entries(scene, length, bucket.points[:, :, None], bucket.points[:, None])
        rows = (3 * entries + torch.arange(3, device=entries.device)).permute(0, 3, 1, 2)  # [W, 3, n, n]
        by_query = rows.transpose(1, 2).flatten(2)[:, None].expand(-1, scene.heads, -1, -1)
        by_key = rows.permute(0, 3, 1, 2).flatten(2)[:, None].expand(-1, scene.heads, -1, -1)
        mask = bucket.real[:, None, None].float().log()

        def attend(q: Tensor, k: Tensor, v: Tensor, *tables: Tensor) -> Tensor:
            table_q, table_k, table_v = (table.flatten(0, 1).transpose(0, 1) for table in tables)
            q = q * q.shape[3] ** -0.5
            scores = q @ k.mT + mask + (q @ table_q.mT).gather(3, by_query).unflatten(3, (3, -1)).sum(3)
            scores = scores + (k @ table_k.mT).gather(3, by_key).unflatten(3, (3, -1)).sum(3).mT
            weights = scores.softmax(3)
            sums = q.new_zeros(*q.shape[:3], 3 * length).scatter_add(3, by_query, weights.repeat(1, 1, 1, 3))
            return weights @ v + sums @ table_v

        return attend

    return _over_buckets(*scene.partition, prepare)


def flex(offsets: Tensor) -> Attend:
    """On points that are grouped by window already."""
    count = int(offsets[-1])
    block = 128
    windows = functional.pad(torch.repeat_interleave(offsets.diff()).int(), (0, -count % block), value=-1)
    # Listing the blocks from each one's first and last window is far quicker than create_block_mask.
    first = windows[::block]
    last = windows.view(-1, block).amax(1)
    touching = (first[:, None] <= last) & (first <= last[:, None])
    single = (first == last) & (windows[block - 1 :: block] >= 0)
    full = touching & single[:, None] & single

    def listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
        columns = blocks.int().argsort(dim=1, descending=True, stable=True)
        return blocks.sum(1).int()[None, None], columns.int()[None, None]

    mask = flex_attention.BlockMask.from_kv_blocks(
        *listed(touching & ~full),
        *listed(full),
        BLOCK_SIZE=block,
        mask_mod=lambda _batch, _head, query, key: windows[query] == windows[key],
        seq_lengths=(count, count),
    )
    attend = compiled(cast(Attend, flex_attention.flex_attention))
    return lambda *qkv: (
        attend(*(x.transpose(0, 1)[None] for x in qkv), block_mask=mask).squeeze(0).transpose(0, 1)
    )


def head_by_head(rows: Tensor) -> Tensor:
    """The same values in the layout that FlexAttention prefers."""
    return rows.transpose(0, 1).contiguous().transpose(0, 1)


def partition(xyz: Tensor, batch: Tensor, window_size: Tensor) -> tuple[Tensor, Tensor]:
    """One integer key and one sort. It leaves out points that are not finite, and the offsets' padding."""
    x, y, z = cells = ((xyz - xyz.amin(0)) / window_size).long().T
    counts = cells.amax(1) + 1
    keys, order = (((batch * counts[2] + z) * counts[1] + y) * counts[0] + x).sort(stable=True)
    return order, keys.unique_consecutive(return_counts=True)[1].cumsum(0)
