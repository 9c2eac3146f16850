"""The part of the table of operators for boxes and images."""

import functools
import math

import torch

from row import Row

_Row = functools.partial(Row, torch_func=False, order=1)


def _normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def random_boxes(*shape, spread=1.0):
    """Boxes of 1 to 3 metres, at any heading, with centres that are `spread` metres from the origin or so."""
    sizes = 1 + 2 * torch.rand(*shape, 3, dtype=torch.float64)
    return torch.cat([spread * _normal(*shape, 2), _normal(*shape, 1) / 2, sizes, 3 * _normal(*shape, 1)], -1)


def footprints(boxes):
    """As 2D boxes, without their headings."""
    return torch.cat([boxes[:, :2] - boxes[:, 3:5] / 2, boxes[:, :2] + boxes[:, 3:5] / 2], 1)


def _wrong_pool(points, boxes, features=None):
    wrong = [
        ({"points": points[..., :2]}, "points must be [B, N, 3], got [2, 37, 2]"),
        ({"boxes": boxes[:1]}, "boxes must be [B, M, 7] with B = 2, got [1, 6, 7]"),
        *(({"margin": margin}, "margin must be finite") for margin in (math.nan, math.inf)),
    ]
    if features is None:
        return wrong
    return [
        *wrong,
        ({"features": features[:, 1:]}, "features must be [B, N, C] with B = 2, N = 37, got [2, 36, 4]"),
        *(({"samples": samples}, "samples must be from 0 to 2^30") for samples in (-1, 2**31)),
    ]


def _roiaware_row(reduce, channels, max_points):
    return _Row(
        "roiaware_pool3d",
        lambda n: {"points": _normal(n, 3), "features": _normal(n, channels), "boxes": random_boxes(6)},
        options={"cells": [2, 3, 2], "reduce": reduce, "max_points": max_points},
        variant=reduce,
        geometry=("points", "boxes"),
        stepwise=("points", "boxes"),
        wrong=lambda points, features, boxes: [
            ({"points": points[None]}, "points must be [N, 3], got [1, 37, 3]"),
            ({"features": features[1:, :1]}, "features must be [N, C] with N = 37, got [36, 1]"),
            ({"boxes": boxes[:, :6]}, "boxes must be [M, 7], got [6, 6]"),
            *(
                ({"cells": cells}, "cells must be three positive numbers")
                for cells in ([2, 0, 2], [2048] * 3)
            ),
            ({"reduce": "avg"}, 'reduce must be "max" or "mean", got "avg"'),
            ({"max_points": -1}, "max_points must not be negative, got -1"),
        ],
    )


def _iou_row(name, aligned):
    return _Row(
        name,
        lambda n: {"a": random_boxes(n), "b": random_boxes(n if aligned else 9)},
        options={"aligned": aligned},
        variant="aligned" if aligned else "",
        geometry=("a", "b"),
        wrong=lambda a, b: [
            ({"a": a[:, :5]}, "a must be [N, 7], got [37, 5]"),
            ({"b": b[:3], "aligned": True}, "b must be [N, 7] with N = 37, got [3, 7]"),
            ({"b": b[0], "aligned": False}, "b must be [M, 7], got [7]"),
        ],
    )


def _nms_row(name, shaped, labelled):
    def make(count):
        # Scores in sixteenths, so that many tie.
        arguments = {
            "boxes": shaped(random_boxes(count)),
            "scores": torch.randint(-16, 16, (count,)).double() / 16,
        }
        return arguments | ({"labels": torch.randint(-1, 2, (count,))} if labelled else {})

    return _Row(
        name,
        make,
        options={"iou_threshold": 0.2137},
        geometry=("boxes",),
        order=0,
        sync=True,
        wrong=lambda boxes, scores, **_: [
            ({"boxes": boxes[:, :3]}, f"boxes must be [N, {boxes.shape[1]}], got [37, 3]"),
            ({"scores": scores[1:]}, "scores must be [N] with N = 37, got [36]"),
            ({"labels": scores[1:].long()}, "labels must be [N] with N = 37, got [36]"),
            ({"labels": scores.float()}, "labels must be int32 or int64, got float32"),
            *(
                ({"iou_threshold": value}, "iou_threshold must be from 0 to 1")
                for value in (-0.1, 1.1, math.nan)
            ),
        ],
    )


def _sobel_row(variant, make):
    return _Row(
        "sobel",
        lambda n: {"image": make(n)},
        variant=variant,
        wrong=lambda image: [
            ({"image": image.flatten()[:5]}, "image must be [..., H, W], got [5]"),
            ({"image": image.byte()}, "image must be float32, float64, float16 or bfloat16, got uint8"),
        ],
    )


BOX_ROWS = [
    *(
        _Row(
            name,
            lambda n: {"points": _normal(2, n, 3), "boxes": random_boxes(2, 6)},
            options={"margin": 0.25},
            geometry=("points", "boxes"),
            order=0,
            wrong=_wrong_pool,
        )
        for name in ("points_in_boxes", "first_box")
    ),
    _roiaware_row("max", channels=8, max_points=None),
    _roiaware_row("mean", channels=3, max_points=5),
    _Row(
        "roipool3d",
        lambda n: {"points": _normal(2, n, 3), "features": _normal(2, n, 4), "boxes": random_boxes(2, 6)},
        options={"samples": 9, "margin": 0.25},
        geometry=("points", "boxes"),
        stepwise=("boxes",),
        promotes=True,
        wrong=_wrong_pool,
    ),
    *(_iou_row(name, aligned) for name in ("box_iou_bev", "box_iou3d") for aligned in (False, True)),
    _nms_row("nms", footprints, labelled=True),
    _nms_row("nms_bev", torch.clone, labelled=False),
    _nms_row("nms3d", torch.clone, labelled=True),
    _sobel_row("tall", lambda n: _normal(2, n, 16)),
    _sobel_row("wide", lambda n: _normal(5, n)),
]
