"""Pooling, IoU and suppression among a detector's proposals."""

import functools
import importlib.util
import sys
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import myop
from bench import boxes_baselines as eager
from bench import sweeps
from bench.rows import Row, forward, forward_backward, scaled, scaled_batch

OBJECTS = 200
CAR = (3.9, 1.6, 1.56)
THRESHOLD = 0.5
SAMPLES = 512


def proposals(count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Guesses at cars that stand on points of a sweep, and their scores."""
    cars = torch.cat([sweeps.clouds(1, OBJECTS)[0], torch.tensor(CAR).expand(OBJECTS, 3)], 1)
    boxes = torch.cat([cars, 2 * torch.pi * torch.rand(OBJECTS, 1)], 1)[torch.randint(OBJECTS, (count,))]
    boxes[:, :3] += torch.empty(count, 3).normal_(0, 0.4)
    boxes[:, 3:6] *= torch.empty(count, 3).uniform_(0.8, 1.2)
    boxes[:, 6] += torch.empty(count).normal_(0, 0.15)
    return boxes.to(device), (torch.randperm(count) / count).to(device)


def _pooling_rows(batch: int, count: int, device: torch.device) -> Iterator[Row]:
    points = sweeps.clouds(batch, 16_384).to(device)
    features = torch.randn(batch, 16_384, 128, device=device)
    boxes = proposals(batch * count, device)[0].view(batch, count, 7)
    # The matmul is not exact, and one point at a box's surface moves all that follow it.
    row = functools.partial(Row, tolerance=0.1)
    yield row(
        f"points_in_boxes {batch} x 16,384, {count} boxes",
        "forward",
        forward(myop.points_in_boxes, points, boxes),
        {"matmul": forward(eager.inside, points, boxes)},
        min_bytes=0,
    )

    def ours(features: Tensor) -> Tensor:
        return myop.roipool3d(points, features, boxes, SAMPLES)[0]

    def theirs(features: Tensor) -> Tensor:
        return eager.pool(points, features, boxes, SAMPLES)

    work, name = f"roipool3d {batch} x 16,384 x 128, {count} boxes", "matmul + index_select"
    grad = torch.randn_like(ours(features))
    yield row(work, "forward", forward(ours, features), {name: forward(theirs, features)}, grad.nbytes)
    yield row(
        work,
        "forward + backward",
        forward_backward(ours, [features], grad),
        {name: forward_backward(theirs, [features], grad)},
        2 * grad.nbytes + features.nbytes,
    )


def _iou_rows(count: int, device: torch.device) -> Iterator[Row]:
    boxes = proposals(count, device)[0]
    work, name = f"box_iou_bev {count:,} x {count:,}", "eager on near pairs"
    grad = torch.randn(count, count, device=device)
    yield Row(
        work,
        "forward",
        forward(myop.box_iou_bev, boxes, boxes),
        {name: forward(eager.iou_bev, boxes, boxes)},
        grad.nbytes,
    )
    # Where two boxes are equal, each method has a gradient of its own.
    inputs = [boxes, boxes + 0.01 * torch.randn_like(boxes)]
    yield Row(
        work,
        "forward + backward",
        forward_backward(myop.box_iou_bev, inputs, grad),
        {name: forward_backward(eager.iou_bev, inputs, grad)},
        grad.nbytes,
        tolerance=1e-2,
    )


def _nms_rows(count: int, device: torch.device) -> Iterator[Row]:
    boxes, scores = proposals(count, device)
    flat = torch.cat([boxes[:, :2] - boxes[:, 3:5] / 2, boxes[:, :2] + boxes[:, 3:5] / 2], 1)

    def row(ours: Callable[..., Tensor], name: str, theirs: Callable[..., Tensor], shapes: Tensor) -> Row:
        ours_step, their_step = (functools.partial(nms, shapes, scores, THRESHOLD) for nms in (ours, theirs))
        return Row(f"{ours.__name__} {count:,}", "forward", ours_step, {name: their_step}, min_bytes=0)

    if importlib.util.find_spec("torchvision"):
        yield row(myop.nms, "torchvision", importlib.import_module("torchvision.ops").nms, flat)
    else:
        print("Skipped nms: it needs torchvision.", file=sys.stderr)
    yield row(myop.nms_bev, "eager in rounds", eager.nms_bev, boxes)


def rows(device: torch.device, scale: float) -> Iterator[Row]:
    if not sweeps.are_there("boxes"):
        return
    batch, rest = scaled_batch(8, scale)
    yield from _pooling_rows(batch, scaled(128, rest), device)
    yield from _iou_rows(scaled(4096, scale**0.5), device)
    for count in (9000, 50_000):
        yield from _nms_rows(scaled(count, scale), device)
