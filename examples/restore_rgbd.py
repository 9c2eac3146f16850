"""Trains one small network twice to restore a noisy photograph: with its depth, and without.

Both runs start from the same weights and see the same crops. The score is taken on the right third of the
image, which neither is trained on.
"""

import argparse
import copy
import math
import sys
import time
from pathlib import Path

import torch
from matplotlib import colormaps
from matplotlib.figure import Figure
from torch import Tensor, nn
from tqdm import tqdm

from myop.nn import DepthAvgPool, DepthConv
from support.options import choose_device, parse_with_common_options
from support.rgbd import ImageError, Rgbd, load_image, stereo_image
from support.scores import psnr

WIDTH = 32
DILATIONS = (2, 4, 2, 1)
POOLS = (3, 7)
CROP = 48
CROPS = 8  # in a batch
MIN_SIDE = 2 * CROP


class Mixed(nn.Module):
    """Half the channels respect the depth's edges. The rest see across them, as most textures need."""

    def __init__(self, inputs: int, dilation: int, alpha: float) -> None:
        super().__init__()
        self.plain = nn.Conv2d(inputs, WIDTH // 2, 3, padding="same", dilation=dilation)
        self.aware = DepthConv(inputs, WIDTH // 2, 3, padding="same", dilation=dilation, alpha=alpha)

    def forward(self, feats: Tensor, depth: Tensor) -> Tensor:
        return torch.cat([self.plain(feats), self.aware(feats, depth)], 1)


class Restorer(nn.Module):
    """It starts from local means, and learns a correction."""

    def __init__(self, alpha: float) -> None:
        super().__init__()
        pools = [DepthAvgPool(size, 1, size // 2, alpha=rate) for rate in (0, alpha) for size in POOLS]
        self.pools = nn.ModuleList(pools)
        self.first = Mixed(3 * (1 + len(pools)), 1, alpha)
        self.rest = nn.ModuleList(Mixed(WIDTH, dilation, alpha) for dilation in DILATIONS)
        self.head = nn.Conv2d(WIDTH, 3, 1)

    def forward(self, noisy: Tensor, depth: Tensor) -> Tensor:
        centred = noisy - 0.5
        means = [pool(centred, depth) for pool in self.pools]
        feats = self.first(2 * torch.cat([centred, *means], 1), depth)
        for layer in self.rest:
            feats = feats + layer(feats.relu(), depth)
        return 0.5 + means[0] + self.head(feats) / 4


def train(model: Restorer, colour: Tensor, depth: Tensor, noise: float, steps: int, title: str) -> None:
    """On crops, each with fresh noise."""
    torch.manual_seed(1)
    both = torch.cat([colour, depth])
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, total_steps=steps + 1)
    for _ in (bar := tqdm(range(steps), desc=title)):
        ys, xs = (torch.randint(side - CROP + 1, (CROPS,)).tolist() for side in both.shape[1:])
        crops = torch.stack([both[:, y : y + CROP, x : x + CROP] for y, x in zip(ys, xs, strict=True)])
        clean, crop_depth = crops.split([3, 1], 1)
        loss = (model(clean + noise * torch.randn_like(clean), crop_depth) - clean).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        bar.set_postfix_str(f"{psnr(loss):.1f} dB", refresh=False)


def draw(image: Rgbd, results: dict[str, Tensor], first_held_out: int, path: Path) -> None:
    """Above, the whole of each; below, the held-out spot where the depth changes most."""
    steps = image.depth.diff(dim=2).abs().nan_to_num()[:, :, first_held_out - 1 :]
    side = min(128, *steps.shape[1:])
    busy = nn.functional.avg_pool2d(steps.clamp(max=float(image.depth.nanmedian()) / 20), side, 4)[0]
    y, x = (4 * int(index) for index in torch.unravel_index(busy.argmax(), busy.shape))
    x += first_held_out

    depth = image.depth[0]
    shades = colormaps["viridis"](((depth - depth.nanmedian()) / depth.nanmedian() + 0.5).numpy())
    pictures = {"Depth, with white holes": shades, "Truth": image.colour.permute(1, 2, 0).numpy()}
    pictures |= {
        title: result.cpu().clamp(0, 1).permute(1, 2, 0).numpy() for title, result in results.items()
    }
    figure = Figure(figsize=(18, 6.6), layout="constrained")
    columns = figure.subplots(2, len(pictures), height_ratios=[3, 4]).T
    for (whole, detail), (title, picture) in zip(columns, pictures.items(), strict=True):
        whole.imshow(picture)
        whole.axvline(first_held_out, color="red", linewidth=0.8)
        whole.set(title=title, xticks=[], yticks=[])
        detail.imshow(picture[y : y + side, x : x + side], interpolation="nearest")
        detail.set(xticks=[], yticks=[])
    figure.savefig(path, dpi=100)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("colour", nargs="?", type=Path, help="a colour image (default: a stereo pair)")
    parser.add_argument("depth", nargs="?", type=Path, help="its depth as a 16-bit PNG, with 0 at holes")
    parser.add_argument(
        "--depth-scale", type=float, default=1000, help="levels to a metre (default: 1000, for millimetres)"
    )
    parser.add_argument("--alpha", type=float, default=8.3, help="per metre (default: 8.3)")
    parser.add_argument("--noise", type=float, default=0.3, help="its standard deviation (default: 0.3)")
    parser.add_argument("--steps", type=int, default=500, help="of each training (default: 500)")
    args = parse_with_common_options(parser, "restore_rgbd.png")
    if args.colour and not args.depth:
        parser.error("a colour image needs its depth image after it")
    for name in ("depth_scale", "alpha", "noise", "steps"):
        if not 0 < getattr(args, name) < 1e9:
            parser.error(f"--{name.replace('_', '-')} must be positive and below 1e9")
    return args


def main() -> None:
    args = parse_arguments()
    device = choose_device(args.device)
    try:
        image = load_image(args.colour, args.depth, args.depth_scale) if args.colour else stereo_image()
        if min(image.depth.shape[1:]) < MIN_SIDE:
            raise ImageError(f"training needs at least {MIN_SIDE} pixels on each side")
    except ImageError as error:
        sys.exit(f"Cannot use {args.colour or 'the default image'}: {error}")
    colour, depth = image.colour.to(device), image.depth.to(device)
    _, height, width = depth.shape
    print(
        f"{image.name}: {width} x {height}, a median depth of {depth.nanmedian():.3g} m, "
        f"{depth.isnan().float().mean():.0%} holes, on {device}"
    )

    torch.manual_seed(0)
    split = 2 * width // 3
    noisy = colour + args.noise * torch.randn_like(colour)
    restored = {"Noisy": noisy}
    untrained = Restorer(args.alpha).to(device)
    start = time.perf_counter()
    # Where all is a hole, the layers are an ordinary convolution and pooling.
    for title, shown in [("Without depth", torch.full_like(depth, math.nan)), ("With depth", depth)]:
        model = copy.deepcopy(untrained)
        train(model, colour[..., :split], shown[..., :split], args.noise, args.steps, title)
        with torch.no_grad():
            restored[title] = model(noisy[None], shown[None])[0].clamp(0, 1)

    print(f"Twice {args.steps} steps took {time.perf_counter() - start:.1f} s. On the held-out third:")
    results = {}
    for title, result in restored.items():
        score = psnr((result - colour)[..., split:].square().mean())
        print(f"  {title:<16}{score:6.2f} dB")
        results[f"{title}: {score:.2f} dB"] = result
    draw(image, results, split, args.out)
    print(f"Wrote {args.out}")


if __name__ == "__main__":
    main()
