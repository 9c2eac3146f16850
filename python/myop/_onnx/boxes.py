"""The portable form of nms."""

import math

import torch
from torch import Tensor

from myop._onnx.common import as_size, count_up, finite_rows, sort


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, labels: Tensor | None) -> Tensor:
    # NaN ranks last, after -inf.
    order = sort((-scores.double()).masked_fill(scores.isnan(), math.inf))[1]
    order = order.index_select(0, sort(scores.isnan().float().index_select(0, order))[1])
    boxes = boxes.float().index_select(0, order)
    # NonMaxSuppression would turn an inverted box round. One without an area overlaps nothing.
    valid = finite_rows(boxes) & (boxes[:, 0] < boxes[:, 2]) & (boxes[:, 1] < boxes[:, 3])
    boxes = boxes.where(valid[:, None], 0)

    # Ranks leave it no ties to break. Each label is a class, in which other boxes score too low to count.
    ranks = (order.shape[0] - count_up(order)).float()[None]
    if labels is not None:
        labels = labels.long().index_select(0, order)
        ranks = ranks.where(labels == labels.unique()[:, None], 0)
    limits = (
        order.new_full((1,), order.shape[0]),
        ranks.new_full((1,), iou_threshold),
        ranks.new_full((1,), 0.5),
    )
    # The exporter wants a symbol for the number of rows, and takes only its name.
    rows = as_size(valid.sum())
    selected = torch.onnx.ops.symbolic(
        "NonMaxSuppression", (boxes[None], ranks[None], *limits), dtype=torch.int64, shape=(rows, 3)
    )
    kept = torch.zeros_like(order).scatter(0, selected[:, 2], 1)
    return order.index_select(0, kept.nonzero()[:, 0])
