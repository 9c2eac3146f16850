"""Trains a radiance field on posed photographs, or on its own renderings of an MRI scan.

Every eighth view is held out, and scored at the end. Ctrl-C stops early, and --resume goes on.
Under torchrun, each process trains on rays of its own.
"""

import argparse
import math
import signal
import statistics
import sys
from pathlib import Path

import torch
from matplotlib import colormaps
from PIL import Image
from torch import Tensor
from tqdm import tqdm

from support import ddp
from support.cameras import to_world
from support.field import Field, Settings
from support.options import add_device_option, choose_device
from support.pixels import Pixels, over
from support.scan_views import views_around
from support.scores import psnr
from support.training import CheckpointError, Trainer
from support.views import View, Views, ViewsError, load_views
from support.volumes import Scan, ScanError, default_scan_path, load_scan

HOLD_OUT = 8
SAMPLES = {"cuda": 1 << 18, "cpu": 1 << 15}  # in a step
SECONDS = {"cuda": 60, "cpu": 120}
SECONDS_PER_SAVE = 300


def load_scene(args: argparse.Namespace, device: torch.device) -> Views:
    if args.scene and (args.scene.is_dir() or args.scene.suffix.lower() in ("", ".json")):
        return load_views(args.scene, args.downscale)
    scan = load_scan(args.scene or default_scan_path())
    return views_around(Scan(scan.voxels.to(device), scan.spacing), 48, max(round(128 / args.downscale), 4))


def train(trainer: Trainer, steps: float, seconds: float, checkpoint: Path) -> None:
    """Until either total is reached."""
    progress = trainer.progress
    stops: list[int] = []
    # The step under way is finished first, so that the checkpoint is consistent.
    usual = signal.signal(signal.SIGINT, lambda number, _: stops.append(number))
    saved_at = progress.seconds
    stopped = False
    layout = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}"
    with tqdm(total=100, desc="Training", bar_format=layout, disable=not ddp.is_main()) as bar:
        while (done := max(progress.steps / steps, progress.seconds / seconds)) < 1 and not stopped:
            error = trainer.step(done)
            stopped = any(ddp.all_reduce_max(len(stops)))
            if int(100 * done) > bar.n:
                bar.set_postfix_str(
                    f"step {progress.steps}, {trainer.rays} rays, {psnr(error):.1f} dB", refresh=False
                )
                bar.update(int(100 * done) - bar.n)
            if progress.seconds > saved_at + SECONDS_PER_SAVE:
                trainer.save(checkpoint)
                saved_at = progress.seconds
        bar.update(0 if stopped else 100 - bar.n)
    trainer.save(checkpoint)
    signal.signal(signal.SIGINT, usual)
    if stopped:
        sys.exit(
            f"Stopped after step {progress.steps}. --resume goes on from {checkpoint}."
            if ddp.is_main()
            else 1
        )


@torch.no_grad()
def render(field: Field, view: View, background: Tensor, rays: int) -> tuple[Tensor, Tensor]:
    """The picture [H, W, 3], and the distance [H, W], which is NaN where there is little to see."""
    parts = []
    for directions in view.lens.directions(background.device).split(rays):
        seen = field.eval()(*to_world(view.pose.to(background.device), directions))
        distance = (seen.depth / seen.opacity).where(seen.opacity > 0.5, torch.nan)
        parts.append(torch.cat([seen.color + (1 - seen.opacity[:, None]) * background, distance[:, None]], 1))
    both = torch.cat(parts).view(view.lens.height, view.lens.width, 4).cpu()
    return both[..., :3].clamp(0, 1), both[..., 3]


def shaded(distance: Tensor) -> Tensor:
    """Near is bright, and nothing is black."""
    known = distance.flatten()[:: distance.numel() // 10**6 + 1]
    near, far = (1 / known).nanquantile(torch.tensor([0.99, 0.01]))
    colors = colormaps["magma"]((0.15 + 0.85 * (1 / distance - far) / (near - far)).numpy())
    return torch.from_numpy(colors[..., :3])


def score(trainer: Trainer, views: list[View], folder: Path) -> float:
    """Writes each view's render and depth map, and returns their mean PSNR."""
    colors = trainer.pixels.colors
    # Cut-outs are shown on white. In a photograph, what no training view saw gets the mean colour.
    is_opaque = bool(colors[:, 3].min() == 255)
    background = colors[::97, :3].float().mean(0) / 255 if is_opaque else torch.ones(3, device=colors.device)
    scores = []
    for number, view in enumerate(views):
        picture, distance = render(trainer.field, view, background, trainer.rays)
        scores.append(psnr((picture - over(background.cpu(), view.pixels)).square().mean()))
        for kind, image in [("render", picture), ("depth", shaded(distance))]:
            Image.fromarray((255 * image).round().byte().numpy()).save(folder / f"{kind}_{number:03}.png")
        print(f"  {number:03}  {view.name:<24}{scores[-1]:6.2f} dB")
    return statistics.mean(scores)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "scene",
        nargs="?",
        type=Path,
        help="a transforms.json or its folder, or a scan (default: nibabel's MRI)",
    )
    parser.add_argument(
        "--seconds", type=float, help="of training in all (default: 60 on a GPU, 120 on a CPU)"
    )
    parser.add_argument("--steps", type=int, help="of training in all, in place of that default")
    parser.add_argument("--downscale", type=float, default=1, help="shrinks the images by this factor")
    parser.add_argument(
        "--out", type=Path, default=Path("nerf"), help="the folder to write to (default: nerf)"
    )
    start = parser.add_mutually_exclusive_group()
    start.add_argument("--resume", action="store_true", help="go on from the checkpoint in that folder")
    start.add_argument("--restart", action="store_true", help="replace that checkpoint")
    add_device_option(parser)
    args = parser.parse_args()
    for name in ("seconds", "steps"):
        if getattr(args, name) is not None and not 0 < getattr(args, name) < 1e12:
            parser.error(f"--{name} must be positive and below 1e12")
    if not 1 <= args.downscale < math.inf:
        parser.error("--downscale must be at least 1")
    return args


def run(args: argparse.Namespace, device: torch.device) -> None:
    checkpoint = args.out / "checkpoint.pt"
    if checkpoint.exists() and not (args.resume or args.restart):
        sys.exit(
            f"{checkpoint} exists. Add --resume to go on from it, --restart to replace it, or another --out."
        )
    torch.backends.cuda.matmul.allow_tf32 = True
    torch.manual_seed(0)
    try:
        scene = load_scene(args, device)
        held_out = scene.views[::HOLD_OUT]
        pixels = Pixels([view for number, view in enumerate(scene.views) if number % HOLD_OUT], device)
        for view in held_out:
            view.lens.directions(device)
    except (ViewsError, ScanError, ValueError) as error:
        sys.exit(f"Cannot use {args.scene or 'the default scan'}: {error}")
    if scene.missing:
        print(f"Skipped {len(scene.missing)} frames whose image is missing, such as {scene.missing[0]}")
    size = f"{held_out[0].lens.width} x {held_out[0].lens.height}"
    print(f"{len(pixels.poses)} views of {size} to learn and {len(held_out)} held out, on {device}")
    if ddp.world_size() > 1:
        print(f"{ddp.world_size()} processes train together")

    samples = SAMPLES[device.type]
    try:
        trainer = (
            Trainer.load(checkpoint, pixels, samples)
            if args.resume
            else Trainer(Settings.suiting(scene), pixels, samples)
        )
    except CheckpointError as error:
        sys.exit(f"Cannot resume from {checkpoint}: {error}")
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"Cannot write to {args.out}: {error}")
    torch.manual_seed(trainer.progress.steps * ddp.world_size() + ddp.rank())
    seconds = args.seconds or (math.inf if args.steps else SECONDS[device.type])
    train(trainer, args.steps or math.inf, seconds, checkpoint)
    if not ddp.is_main():
        return

    print(f"{trainer.progress.steps} steps took {trainer.progress.seconds:.1f} s. On the held-out views:")
    print(f"  {'Mean PSNR':<29}{score(trainer, held_out, args.out):6.2f} dB")
    print(f"Wrote renders, depth maps and {checkpoint.name} to {args.out}")


def main() -> None:
    args = parse_arguments()
    device = choose_device(args.device)
    with ddp.process_group(device):
        run(args, device)


if __name__ == "__main__":
    main()
