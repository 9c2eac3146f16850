"""Trains a detector of cars on simulated LiDAR sweeps, scores it, and draws its boxes from above.

It needs no download: each step casts a sensor's rays into new streets. The picture shows a held-out street,
or your sweep, whose sensor must be at the origin with z up.
"""

import argparse
import math
import sys
import time
from pathlib import Path

import numpy as np
import torch
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from torch import Tensor
from tqdm import tqdm

import myop
from support.cloud_files import CloudError
from support.clouds import add_cloud_options, load_sweep
from support.detector import HEIGHT, Detector, detect, loss
from support.options import choose_device, parse_with_common_options
from support.streets import MIN_HITS, REACH, Scenes, Simulator

STEPS = {"cpu": 1000, "cuda": 800}
BATCH = {"cpu": 2, "cuda": 8}
HELD_OUT = 50
MIN_IOU = 0.5
MIN_SCORE = 0.3
SENSOR_HEIGHT = 1.8


def train(model: Detector, simulator: Simulator, steps: int, device: torch.device) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 8e-3, total_steps=steps + 1, pct_start=0.15)
    for step in (bar := tqdm(range(steps), desc="training")):
        with device:
            scenes = simulator(BATCH[device.type])
        error = loss(model, scenes)
        optimizer.zero_grad()
        error.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 5)
        optimizer.step()
        schedule.step()
        if step % 10 == 0:
            bar.set_postfix_str(f"loss {error.item():.2f}", refresh=False)


def average_precision(found: list[tuple[Tensor, Tensor]], scenes: list[Scenes]) -> float:
    """Over all recalls. A box on a car that too few rays hit is neither right nor wrong."""
    scores, right = [], []
    for (boxes, box_scores), scene in zip(found, scenes, strict=True):
        iou, car = myop.box_iou_bev(boxes, scene.cars[0]).max(1)
        # Suppression leaves no two boxes that match one car.
        counts = (iou < MIN_IOU) | (scene.hits[0, car] >= MIN_HITS)
        scores.append(box_scores[counts])
        right.append(iou[counts] >= MIN_IOU)
    ranked = torch.cat(right)[torch.cat(scores).argsort(descending=True)].cpu()
    precision = ranked.cumsum(0) / torch.arange(1, len(ranked) + 1)
    cars = sum(int((scene.hits >= MIN_HITS).sum()) for scene in scenes)
    return float(precision.flip(0).cummax(0).values.flip(0)[ranked].sum()) / cars


def ground_offset(points: Tensor) -> float:
    """How far the ground is above where the detector expects it, if that is beyond what it has seen."""
    around = points[points[:, :2].norm(dim=1) < 20, 2]
    offset = float(np.quantile(around, 0.1)) + SENSOR_HEIGHT if len(around) else 0
    return offset if abs(offset) > 0.7 else 0


def load_points(args: argparse.Namespace) -> tuple[Tensor, float]:
    points = load_sweep(args.sweep, args.layout, args.columns).xyz
    offset = ground_offset(points)
    if offset:
        print(f"The ground seems to lie at z = {offset - SENSOR_HEIGHT:.1f} m, so the grid moves with it.")
    points = points - torch.tensor([0, 0, offset])
    if not (points.abs() < torch.tensor([REACH, REACH, HEIGHT])).all(1).any():
        raise CloudError(f"none of its points is within {REACH} m of the origin, where the sensor must be")
    return points, offset


def _outlines(boxes: Tensor) -> list[np.ndarray]:
    corners = torch.complex(
        boxes[:, 3:4] * torch.tensor([1, -1, -1, 1]), boxes[:, 4:5] * torch.tensor([1, 1, -1, -1])
    )
    return list((torch.view_as_real(corners / 2 * (1j * boxes[:, 6:]).exp()) + boxes[:, None, :2]).numpy())


def draw(name: str, points: Tensor, boxes: Tensor, truth: Tensor | None, path: Path) -> None:
    x, y, z = points[points[:, 2].argsort()].numpy().T
    figure = Figure(figsize=(11, 11), layout="constrained")
    axes = figure.subplots()
    axes.scatter(x, y, 1.5, z, linewidths=0, vmin=-2.5, vmax=0.5, cmap="winter")
    if truth is not None:
        axes.add_collection(PolyCollection(_outlines(truth), facecolors="#ffffff50", label="cars"))
    axes.add_collection(
        PolyCollection(_outlines(boxes), facecolors="none", edgecolors="orange", label="found")
    )
    axes.set(title=f"{name} from above", xlabel="x, m", ylabel="y, m", aspect="equal", facecolor="black")
    axes.set(xlim=(-REACH, REACH), ylim=(-REACH, REACH))
    axes.legend(loc="upper right", facecolor="dimgrey", labelcolor="white")
    figure.savefig(path, dpi=100)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add_cloud_options(parser, "a held-out street")
    parser.add_argument(
        "--centres", type=int, default=4096, help="the most that become boxes (default: 4096)"
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--steps", type=int, help=f"of training (default: {STEPS['cpu']}, or {STEPS['cuda']} on a GPU)"
    )
    source.add_argument(
        "--weights", type=Path, help="skip training, and use the .pt file that a run left beside --out"
    )
    args = parse_with_common_options(parser, "find_objects.png")
    if args.centres < 1 or (args.steps is not None and args.steps < 1):
        parser.error("--centres and --steps must be at least 1")
    return args


def prepare_model(args: argparse.Namespace, simulator: Simulator, device: torch.device) -> Detector:
    torch.manual_seed(0)
    model = Detector().to(device)
    if args.weights:
        try:
            model.load_state_dict(torch.load(args.weights, device))
        except Exception as error:  # what torch.load raises depends on the file's bytes
            sys.exit(f"Cannot use {args.weights} as this detector's weights: {error}")
    else:
        steps, path, start = (
            args.steps or STEPS[device.type],
            args.out.with_suffix(".pt"),
            time.perf_counter(),
        )
        train(model, simulator, steps, device)
        torch.save(model.state_dict(), path)
        print(f"{steps} steps took {time.perf_counter() - start:.1f} s on {device}. Wrote {path}")
    return model.eval()


def main() -> None:
    args = parse_arguments()
    device = choose_device(args.device)
    try:
        points, offset = load_points(args) if args.sweep else (None, 0)
    except CloudError as error:
        sys.exit(f"Cannot use {args.sweep}: {error}")
    torch.manual_seed(1)
    with device:
        simulator = Simulator()
        held_out = [simulator(1) for _ in range(HELD_OUT)]
    model = prepare_model(args, simulator, device)
    score = average_precision([detect(model, scene.points, args.centres) for scene in held_out], held_out)
    print(f"Average precision at a BEV IoU of {MIN_IOU}, on {HELD_OUT} held-out streets: {score:.3f}")

    if points is None:
        scene = held_out[0]
        name, points, truth = (
            "A held-out street",
            scene.points.cpu(),
            scene.cars[scene.hits >= MIN_HITS].cpu(),
        )
    else:
        name, truth = args.sweep.name, None
    boxes, scores = (result.cpu() for result in detect(model, points.to(device), args.centres))
    boxes = boxes[scores >= MIN_SCORE]
    print(f"{name}: {len(points):,} points. Boxes kept: {len(boxes)}")
    for (x, y, z, *_, heading), confidence in zip(boxes.tolist(), scores.tolist(), strict=False):
        place = f"x {x:.1f} m, y {y:.1f} m, heading {math.degrees(heading) % 180:.0f} degrees"
        print(f"  at {place}, z {z + offset:.1f} m, score {confidence:.2f}")
    draw(name, points, boxes, truth, args.out)
    print(f"Wrote {args.out}")


if __name__ == "__main__":
    main()
