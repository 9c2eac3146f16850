"""Random arguments for the attention operators, in float64 and int64 on the CPU."""

import torch
from torch.nn import functional

# A power of two, and radii on a coarser grid, so that no rounding moves a pair across a radial edge.
RADIAL_STEP = 1 / 16


def rows(count, heads, channels):
    return torch.randn(count, heads, channels, dtype=torch.float64)


def table(length, heads, channels):
    return torch.randn(length, 3, heads, channels, dtype=torch.float64) / 4


def offsets_of(sizes):
    return functional.pad(torch.as_tensor(sizes, dtype=torch.int64).cumsum(0), (1, 0))


def random_offsets(total, segments):
    """Uneven segments, some of them empty."""
    cuts = torch.randint(total + 1, (segments - 1,)).sort().values
    return torch.cat([cuts.new_zeros(1), cuts, cuts.new_full([1], total)])


def windows(offsets, heads, channels, length=0, radial=False, ordered=True, tables="qkv"):
    """The tensor arguments of window_attention. The bins reach past both ends of the tables."""
    count = int(offsets[-1])
    arguments = {name: rows(count, heads, channels) for name in "qkv"} | {"offsets": offsets}
    if ordered:
        arguments["order"] = torch.randperm(count)
    if length:
        arguments["bins"] = torch.randint(-2, length * 2 // 3 + 1, (count, 3))
        arguments |= {f"table_{name}": table(length, heads, channels) for name in tables}
    if radial:
        arguments["radius"] = torch.randint(128, (count,)).double() / 8
    return arguments


def _pair_count(queries):
    return 5 * queries


def _key_count(queries):
    return queries + 4


def scores_on_pairs(count, heads, channels, length=0):
    pairs, keys = _pair_count(count), _key_count(count)
    arguments = {
        "q": rows(count, heads, channels),
        "k": rows(keys, heads, channels),
        "index_0": torch.randint(max(count, 1), (pairs,)),
        "index_1": torch.randint(keys, (pairs,)),
    }
    if length:
        arguments |= {name: table(length, heads, channels) for name in ("table_q", "table_k")}
        arguments["rel_idx"] = torch.randint(length, (pairs, 3))
    return arguments


def segments(count, heads):
    pairs = _pair_count(count)
    return {"scores": rows(pairs, heads, 1)[..., 0], "offsets": random_offsets(pairs, count + 1)}


def values_on_pairs(count, heads, channels, length=0):
    attn, offsets = segments(count, heads).values()
    arguments = {
        "attn": attn,
        "v": rows(_key_count(count), heads, channels),
        "offsets": offsets,
        "index_1": torch.randint(_key_count(count), (len(attn),)),
    }
    if length:
        arguments["table"] = table(length, heads, channels)
        arguments["rel_idx"] = torch.randint(length, (len(attn), 3))
    return arguments
