"""Takes a cloud through the stages of a two-stage detector, times each, and draws the result from above.

There is no network, so nothing is recognised: a box is proposed wherever points stand above their
surroundings, and scored by how well its points fill it. The operators and the sizes are a detector's.
"""

import argparse
import math
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from torch import Tensor

import myop
from support.clouds import Cloud, CloudError, add_cloud_options, load_sweep, stereo_cloud
from support.options import choose_device, parse_with_common_options

CAR = (4.2, 1.9, 1.6)
STEREO_SCALE = 0.12  # that scene is a room, so its boxes are smaller
HEADINGS = 6
NEIGHBOURS = 64
SAMPLES = 128
CELLS = (6, 3, 3)  # into which a box is cut, to see how much of it holds points
MIN_SCORE = 0.3

Result = TypeVar("Result")


def timed(name: str, device: torch.device, stage: Callable[[], Result]) -> Result:
    """The second run is the one that counts, since the first loads the kernels."""
    for _ in range(2):
        start = time.perf_counter()
        result = stage()
        if device.type == "cuda":
            torch.cuda.synchronize()
    print(f"  {name:<52}{1e3 * (time.perf_counter() - start):8.2f} ms")
    return result


def sample(points: Tensor, count: int) -> Tensor:
    return myop.group_points(points, myop.farthest_point_sample(points, count)[..., None])[:, :, 0]


def ground_below(centres: Tensor, radius: float) -> Tensor:
    """The height of the lowest neighbour. The centres are spread evenly, unlike the points of a sweep."""
    from_above = centres * centres.new_tensor([1, 1, 0])
    index = myop.ball_query(from_above, from_above, radius, NEIGHBOURS)
    return myop.group_points(centres, index)[..., 2].masked_fill(index < 0, math.inf).amin(2)


def propose(centres: Tensor, ground: Tensor, size: Tensor) -> Tensor:
    """Boxes [M, 7] at every heading, a little above the ground, around the centres that they would hold."""
    middle = ground + 0.7 * size[2]
    places = torch.cat([centres[..., :2], middle[..., None]], -1)[
        (centres[..., 2] - middle).abs() < size[2] / 2
    ]
    boxes = torch.cat([places, size.expand_as(places)], 1).repeat_interleave(HEADINGS, 0)
    headings = torch.arange(len(boxes), device=boxes.device) % HEADINGS * (math.pi / HEADINGS)
    return torch.cat([boxes, headings[:, None]], 1)


def filled_share(pooled: Tensor, boxes: Tensor) -> Tensor:
    """The share of each box's cells in which it has a point."""
    x, y, z = (pooled[..., :3] - boxes[:, None, :3]).unbind(2)
    cos, sin = boxes[:, 6:].cos(), boxes[:, 6:].sin()
    within = torch.stack([x * cos + y * sin, y * cos - x * sin, z], 2) / boxes[:, None, 3:6] + 0.5
    cell = (within.clamp(0, 0.999) * within.new_tensor(CELLS)).long()
    numbers = (cell[..., 0] * CELLS[1] + cell[..., 1]) * CELLS[2] + cell[..., 2]
    return within.new_zeros(len(boxes), math.prod(CELLS)).scatter_(1, numbers, 1).mean(1)


def detect(cloud: Cloud, count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The sampled centres, and the boxes that are kept."""
    # Pooling takes a box's first points, which in the order of a scan would all lie on one line.
    shuffled = cloud.subset(torch.randperm(len(cloud.xyz)))
    points, features = shuffled.xyz[None].to(device), shuffled.values[None].to(device)
    size = points.new_tensor(CAR) * (1 if cloud.is_sweep else STEREO_SCALE)
    radius = float(size[0]) / 2

    centres = timed(f"sampling {count:,} centres", device, lambda: sample(points, count))
    ground = timed(f"grouping {NEIGHBOURS} neighbours of each", device, lambda: ground_below(centres, radius))
    boxes = propose(centres, ground, size)
    pooled, _ = timed(
        f"pooling {SAMPLES} points in each of {len(boxes):,} boxes",
        device,
        lambda: myop.roipool3d(points, features, boxes[None], SAMPLES),
    )
    scores = timed("scoring, in plain PyTorch", device, lambda: filled_share(pooled[0], boxes))
    kept = timed("suppressing", device, lambda: myop.nms_bev(boxes, scores, 0.01))
    return centres[0].cpu(), boxes[kept[scores[kept] >= MIN_SCORE]].cpu()


def draw(cloud: Cloud, centres: Tensor, boxes: Tensor, path: Path) -> None:
    x, y, z = cloud.xyz[cloud.xyz[:, 2].argsort()].numpy().T
    corners = torch.complex(
        boxes[:, 3:4] * torch.tensor([1, -1, -1, 1]), boxes[:, 4:5] * torch.tensor([1, 1, -1, -1])
    )
    corners = torch.view_as_real(corners / 2 * (1j * boxes[:, 6:]).exp()) + boxes[:, None, :2]
    figure = Figure(figsize=(11, 9), layout="constrained")
    axes = figure.subplots()
    low, high = np.quantile(z, [0.02, 0.98])
    axes.scatter(x, y, 1, z, linewidths=0, vmin=low, vmax=high, cmap="winter")
    axes.scatter(centres[:, 0], centres[:, 1], 2, "white", linewidths=0)
    axes.add_collection(PolyCollection(list(corners.numpy()), facecolors="none", edgecolors="orange"))
    axes.set(
        title=f"{cloud.name} from above: sampled centres, and the boxes that are kept",
        xlabel="x, m",
        ylabel="y, m",
    )
    middle_x, middle_y = np.median(x), np.median(y)
    reach = float(np.quantile(np.hypot(x - middle_x, y - middle_y), 0.97)) + 1e-3
    axes.set(xlim=(middle_x - reach, middle_x + reach), ylim=(middle_y - reach, middle_y + reach))
    axes.set(aspect="equal", facecolor="black")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_cloud_options(parser)
    parser.add_argument("--centres", type=int, default=4096, help="the most to sample (default: 4096)")
    args = parse_with_common_options(parser, "find_objects.png")
    if args.centres < 1:
        parser.error("--centres must be at least 1")
    device = choose_device(args.device)
    torch.manual_seed(0)
    try:
        cloud = load_sweep(args.sweep, args.layout) if args.sweep else stereo_cloud()
    except CloudError as error:
        sys.exit(f"Cannot use {args.sweep or 'the default cloud'}: {error}")
    print(f"{cloud.name}: {len(cloud.xyz):,} points, on {device}")
    centres, boxes = detect(cloud, min(args.centres, len(cloud.xyz)), device)
    print(f"Boxes kept: {len(boxes)}")
    for x, y, _, _, _, _, heading in boxes[:3].tolist():
        print(f"  at x {x:.1f} m, y {y:.1f} m, heading {math.degrees(heading):.0f} degrees")
    draw(cloud, centres, boxes, args.out)
    print(f"Wrote {args.out}")


if __name__ == "__main__":
    main()
