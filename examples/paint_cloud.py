"""Trains a small window transformer to paint a point cloud from the few points whose colour it is shown.

On a LiDAR sweep, the colour is the reflectance. The score is taken on points that it is never shown, and
never trained on.
"""

import argparse
import math
import sys
import time
from pathlib import Path

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.figure import Figure
from torch import Tensor, nn
from tqdm import tqdm

import myop
from myop.nn import WindowAttention, Windows
from support.cloud_files import CloudError
from support.clouds import Cloud, add_cloud_options, load_sweep, stereo_cloud
from support.options import choose_device, parse_with_common_options
from support.scores import psnr

WIDTH = 32
HEADS = 2
BLOCKS = 4
NEIGHBOURS = 24  # that a point should find in its window
MAX_NEIGHBOURS = 200
HELD_OUT = 0.4  # the share of the points that is kept for the score
MIN_POINTS = 100


class Block(nn.Module):
    def __init__(self, window_size: float, shift: bool) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.attention = WindowAttention(WIDTH, HEADS, window_size, bins=8, shift=shift)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH)
        )

    def forward(self, feats: Tensor, xyz: Tensor, windows: Windows) -> Tensor:
        feats = feats + self.attention(self.norm(feats), xyz, windows=windows)
        return feats + self.mlp(feats)


class Painter(nn.Module):
    """It sees positions only through the attention's tables, so it cannot learn the cloud by heart."""

    def __init__(self, xyz: Tensor, channels: int, window_size: float) -> None:
        super().__init__()
        blocks = [Block(window_size, shift=i % 2 == 1) for i in range(BLOCKS)]
        self.embed = nn.Linear(channels + 1, WIDTH)
        self.blocks = nn.ModuleList(blocks)
        self.head = nn.Linear(WIDTH, channels)
        # The points never move, so two partitions serve every block and every step.
        self.xyz = xyz
        self.windows = [block.attention.partition(xyz) for block in blocks[:2]]

    def forward(self, values: Tensor, shown: Tensor) -> Tensor:
        centre, spread = values[shown].mean(), values[shown].std().clamp(min=1e-3)
        feats = self.embed(
            torch.cat([(values - centre) / spread, torch.ones_like(values[:, :1])], 1) * shown[:, None]
        )
        for i, block in enumerate(self.blocks):
            feats = block(feats, self.xyz, self.windows[i % 2])
        return centre + spread * self.head(feats)


def choose_window(xyz: Tensor) -> float:
    """The largest side at which the median point has no more than NEIGHBOURS in its window."""
    side = max(float((xyz.amax(0) - xyz.amin(0)).max()), 1e-3)
    while side > 1e-3:
        sizes = myop.window_partition(xyz, None, [side] * 3)[1].diff()
        if sizes.repeat_interleave(sizes).median() <= NEIGHBOURS:
            break
        side /= 1.15
    return side


def without_crowds(cloud: Cloud, side: float) -> Cloud:
    """Thins the fullest windows, whose pairs would take most of the time. A sweep has one at the sensor."""
    order, offsets = myop.window_partition(cloud.xyz, None, [side] * 3)
    sizes = offsets.diff()
    kept = torch.rand(len(order)) * sizes.repeat_interleave(sizes) < MAX_NEIGHBOURS
    return cloud.subset(order[kept].sort().values)


def window_means(values: Tensor, shown: Tensor, windows: Windows) -> Tensor:
    """What no training gives: attention whose weights are equal on the shown points, and 0 on the rest."""
    v = values.where(shown[:, None], values[shown].mean(0))[:, None]
    k = torch.zeros_like(v).masked_fill(~shown[:, None, None], -50)
    return myop.window_attention(torch.ones_like(v), k, v, windows.offsets, windows.order)[:, 0]


def train(model: Painter, values: Tensor, known: Tensor, steps: int) -> list[float]:
    """Each step hides some of the known points, and learns to paint those."""
    tables = [parameter for name, parameter in model.named_parameters() if name.endswith("_table")]
    rest = [parameter for name, parameter in model.named_parameters() if not name.endswith("_table")]
    optimizer = torch.optim.Adam([{"params": tables}, {"params": rest}])
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [6e-2, 1e-2], total_steps=steps + 1)
    history = []
    for _ in (bar := tqdm(range(steps), desc="training")):
        hidden = known & (torch.rand(len(known), device=known.device) < 0.3)
        loss = (model(values, known & ~hidden) - values)[hidden].square().mean()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 10 * loss.item())
        optimizer.step()
        schedule.step()
        history.append(psnr(loss))
        bar.set_postfix_str(f"{history[-1]:.1f} dB", refresh=False)
    return history


def draw(cloud: Cloud, panels: dict[str, Tensor], history: list[float], path: Path) -> None:
    """A sweep is seen from above, and the stereo cloud from its camera. NaN is drawn grey."""
    x, y, z = cloud.xyz.unbind(1)
    across, up, nearness = (x, y, z) if cloud.is_sweep else (-y / x, z / x, -x)
    far_first = nearness.argsort()
    reach = torch.tensor([0.03, 0.97] if cloud.is_sweep else [0.0, 1.0])
    brightest = max(float(np.quantile(cloud.values, 0.99)), 1e-3)
    figure = Figure(figsize=(13, 9), layout="constrained")
    *views, curve = figure.subplots(2, 2).flatten()
    for axes, (title, values) in zip(views, panels.items(), strict=True):
        colours = values.cpu()[far_first].clamp(0, 1).numpy()
        blank = np.isnan(colours[:, :1])
        if colours.shape[1] == 1:
            colours = colormaps["turbo"](colours[:, 0] / brightest)[:, :3]
        area = 4 if cloud.is_sweep else 6e5 / len(x)
        axes.scatter(across[far_first], up[far_first], area, np.where(blank, 0.5, colours), linewidths=0)
        axes.set(title=title, aspect="equal", facecolor="black", xticks=[], yticks=[])
        axes.set(xlim=np.quantile(across, reach), ylim=np.quantile(up, reach))
    curve.plot(history)
    curve.set(title="PSNR on the hidden training points", xlabel="step", ylabel="dB")
    figure.savefig(path, dpi=100)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add_cloud_options(parser, "a stereo cloud")
    parser.add_argument("--points", type=int, default=40_000, help="the most to use (default: 40000)")
    parser.add_argument("--steps", type=int, default=200, help="of training (default: 200)")
    args = parse_with_common_options(parser, "paint_cloud.png")
    if args.points < MIN_POINTS or args.steps < 1:
        parser.error(f"--points must be at least {MIN_POINTS}, and --steps at least 1")
    return args


def main() -> None:
    args = parse_arguments()
    device = choose_device(args.device)
    torch.manual_seed(0)
    try:
        whole = load_sweep(args.sweep, args.layout, args.columns) if args.sweep else stereo_cloud()
        if whole.values.shape[1] == 0:
            raise CloudError("it has neither colours nor reflectance to paint")
        if len(whole.xyz) < MIN_POINTS:
            raise CloudError(f"it has {len(whole.xyz)} points, and training needs {MIN_POINTS}")
    except CloudError as error:
        sys.exit(f"Cannot use {args.sweep or 'the default cloud'}: {error}")
    cloud = whole.thinned(args.points)
    side = choose_window(cloud.xyz)
    cloud = without_crowds(cloud, side)
    xyz, values = cloud.xyz.to(device), cloud.values.to(device)
    known = torch.rand(len(xyz)).to(device) > HELD_OUT
    print(f"{cloud.name}: {len(xyz):,} of {len(whole.xyz):,} points, windows of {side:.2g} m, on {device}")

    model = Painter(xyz, values.shape[1], side).to(device)
    start = time.perf_counter()
    history = train(model, values, known, args.steps)
    print(f"{args.steps} steps took {time.perf_counter() - start:.1f} s. On the held-out points:")
    with torch.no_grad():
        painted = model(values, known)
    for name, guess in [
        ("mean of the window", window_means(values, known, model.windows[0])),
        ("transformer", painted),
    ]:
        print(f"  {name:<20}{psnr((guess - values)[~known].square().mean()):6.2f} dB")

    given = known[:, None]
    panels = {
        "Shown, with the held-out points in grey": values.where(given, math.nan),
        "Painted": values.where(given, painted),
        "Truth": values,
    }
    draw(cloud, panels, history, args.out)
    print(f"Wrote {args.out}")


if __name__ == "__main__":
    main()
