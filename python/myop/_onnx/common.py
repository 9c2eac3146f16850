"""What the portable forms share."""

import functools
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from myop._torch_private import assume

Pair = Sequence[int]


def working_type(*tensors: Tensor) -> torch.dtype:
    return functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors), torch.float32)


def widened(*tensors: Tensor) -> list[Tensor]:
    """In one type, which is at least float32."""
    return [tensor.to(working_type(*tensors)) for tensor in tensors]


def constants(values: Sequence[float], like: Tensor) -> Tensor:
    """The second trace cannot take in a tensor of data, so this is made of operators."""
    return torch.cat([like.new_full((1,), value) for value in values])


def count_up(like: Tensor, dim: int = 0) -> Tensor:
    return torch.arange(like.shape[dim], device=like.device)


def finite_rows(rows: Tensor) -> Tensor:
    return (rows - rows).sum(-1) == 0


def sort(keys: Tensor) -> tuple[Tensor, Tensor]:
    """Rising and stable: ONNX's TopK gives a tie to the lower index. No key may be NaN."""
    return keys.topk(keys.shape[0], largest=False)


def padded(values: Tensor, before: int, after: int, value: float = 0) -> Tensor:
    """Along the last axis."""
    lead = values.shape[:-1]
    return torch.cat(
        [values.new_full((*lead, before), value), values, values.new_full((*lead, after), value)], -1
    )


def running_totals(values: Tensor) -> Tensor:
    """The sum before each value, and then that of all."""
    return padded(values, 1, 0).cumsum(0)


def segment_of_each(offsets: Tensor, total: int) -> Tensor:
    ends = offsets[1:]
    return ends.new_zeros(total + 1).scatter_add(0, ends, torch.ones_like(ends)).cumsum(0)[:-1]


def reduce_rows(values: Tensor, targets: Tensor, start: Tensor, reduction: str = "sum") -> Tensor:
    """Each row of ``start``, reduced with the rows of ``values`` that have it as their target."""
    # index_add would become ScatterND, in which onnxruntime's threads race for a repeated index.
    index = targets[(..., *[None] * (values.dim() - 1))].expand_as(values)
    return start.scatter_reduce(0, index, values, reduction)


def rows_at(table: Tensor, index: Tensor) -> Tensor:
    """``table[index]`` for a table of two dimensions, as a single Gather."""
    return torch.nn.functional.embedding(index, table)


def as_size(count: Tensor) -> int:
    """A size that is known only when the model runs."""
    size = cast(int, count.item())
    assume(size >= 0)
    return size


def pair(sizes: Pair) -> tuple[int, int]:
    return sizes[0], sizes[-1]


def tap_positions(image: Tensor, kernel: Pair, stride: Pair, padding: Pair, dilation: Pair) -> list[Tensor]:
    """For rows and for columns, [windows, kernel]: where each tap lies in the padded image."""
    found = []
    for size, count, step, pad, gap in zip(image.shape[2:], kernel, stride, padding, dilation, strict=True):
        windows = (size + 2 * pad - gap * (count - 1) - 1) // step + 1
        starts = step * torch.arange(windows, device=image.device)
        found.append(starts[:, None] + gap * torch.arange(count, device=image.device))
    return found
