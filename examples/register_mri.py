"""Renders an MRI scan, reslices it on an oblique plane, and registers a rotated copy onto it."""

import argparse
import math
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch.nn import functional
from tqdm import tqdm

import myop
from support.options import choose_device, parse_with_common_options
from support.scan_views import portrait
from support.volumes import Scan, ScanError, default_scan_path, load_scan

# From a volume [X, Y, Z] and points [N, 3] in [-1, 1] to intensities [N].
Sampler = Callable[[Tensor, Tensor], Tensor]

AXIS = functional.normalize(torch.tensor([0.15, -0.1, 1.0]), dim=0)  # about which the copy is rotated
TILT = torch.tensor([0.17, 0.09, 0.0])  # of the oblique plane, as a rotation vector
BLURS = (9, 3, 1)  # in voxels: a blurred scan pulls from further away, and a sharp one more exactly
STEPS_PER_BLUR = 50
POINTS = 200_000


def with_myop(volume: Tensor, points: Tensor) -> Tensor:
    return myop.trilinear_grid(volume[..., None], points).view(-1)


def with_grid_sample(volume: Tensor, points: Tensor) -> Tensor:
    zyx = points.flip(1)[None, None, None]
    return functional.grid_sample(volume[None, None], zyx, align_corners=True).view(-1)


def rotate(points: Tensor, rotation: Tensor, scan: Scan) -> Tensor:
    """Rotates points in [-1, 1] about the scan's centre, rigidly in millimetres."""
    half_size = (scan.spacing * (torch.tensor(scan.voxels.shape) - 1) / 2).to(points)
    identity = torch.eye(3, device=rotation.device)
    matrix = torch.linalg.matrix_exp(torch.linalg.cross(rotation.expand(3, 3), identity)).to(points)
    return torch.mm(points, half_size[:, None] * matrix / half_size)


def lattice(*sizes: int, device: torch.device) -> Tensor:
    axes = [
        torch.linspace(-1, 1, size, device=device) if size > 1 else torch.zeros(1, device=device)
        for size in sizes
    ]
    return torch.cartesian_prod(*axes)


def blurred(volume: Tensor, width: int) -> Tensor:
    padded = functional.pad(volume[None], [width // 2] * 6, mode="replicate")
    for window in ([width, 1, 1], [1, width, 1], [1, 1, width]):
        padded = functional.avg_pool3d(padded, window, stride=1)
    return padded[0]


def register(scan: Scan, copy: Tensor, points: Tensor, sample: Sampler, label: str) -> list[Tensor]:
    """The rotation vector after each step of fitting copy(rotate(p)) to scan(p)."""
    rotation = torch.zeros(3, requires_grad=True)
    optimiser = torch.optim.Adam([rotation], lr=0.03, betas=(0.7, 0.9))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, len(BLURS) * STEPS_PER_BLUR)
    history = []
    with tqdm(total=len(BLURS) * STEPS_PER_BLUR, desc=f"Registering with {label}", disable=None) as progress:
        for width in BLURS:
            target, moving = sample(blurred(scan.voxels, width), points), blurred(copy, width)
            for _ in range(STEPS_PER_BLUR):
                rotated = rotate(points, rotation, scan)
                # What has rotated out of the field of view says nothing about the fit.
                in_view = rotated.detach().abs().amax(1) < 1
                loss = ((sample(moving, rotated) - target).square() * in_view).sum() / in_view.sum().clamp(
                    min=1
                )
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()
                schedule.step()
                history.append(rotation.detach().clone())
                progress.update()
    return history


def seconds(job: Callable[[], object]) -> float:
    start = time.perf_counter()
    job()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def sampling_ms(sample: Sampler, volume: Tensor, points: Tensor) -> float:
    """The time of one sampling of the volume and its gradient to the points."""
    points = points.detach().requires_grad_()
    times = [seconds(lambda: torch.autograd.grad(sample(volume, points).sum(), points)) for _ in range(9)]
    return 1e3 * statistics.median(times)


def draw(scan: Scan, copy: Tensor, history: list[Tensor], angle: float, path: Path) -> None:
    size = scan.spacing * torch.tensor(scan.voxels.shape)
    width, height = (max(2, round(400 * float(side / size[:2].max()))) for side in size[:2])
    plane = rotate(lattice(width, height, 1, device=copy.device), TILT, scan)

    def reslice(volume: Tensor, points: Tensor) -> Tensor:
        return with_myop(volume, points).view(width, height).T.flip(0).cpu().clamp(0, 1)

    original = reslice(scan.voxels, plane)
    panels = {
        "The scan on an oblique plane": original,
        f"A copy (green), turned by {angle:g}°": reslice(copy, plane),
        "The copy, registered": reslice(copy, rotate(plane, history[-1], scan)),
    }
    figure = Figure(figsize=(15, 2.8), layout="constrained")
    rendering, *images, chart = figure.subplots(1, len(panels) + 2)
    rendering.imshow(portrait(scan, 400, 300).cpu())
    rendering.set_title("The scan as a volume")
    rendering.set_axis_off()
    for axes, (title, green) in zip(images, panels.items(), strict=True):
        axes.imshow(torch.stack([original, green, original], 2))
        axes.set_title(title)
        axes.set_axis_off()
    chart.axhline(abs(angle), color="gray", linestyle="--", label="true")
    chart.plot([math.degrees(rotation.norm()) for rotation in history], color="tab:green", label="estimated")
    chart.set(title="Angle in degrees", xlabel="step")
    chart.legend(loc="lower right")
    figure.savefig(path, dpi=110, format="png")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan", nargs="?", type=Path, help="a NIfTI, .npy or .npz file (default: nibabel's)")
    parser.add_argument("--key", help="the array to take from an .npz file that holds several")
    parser.add_argument("--spacing", type=float, nargs=3, metavar=("X", "Y", "Z"), help="the size of a voxel")
    parser.add_argument("--angle", type=float, default=15, help="degrees to rotate the copy by (default: 15)")
    args = parse_with_common_options(parser, "register_mri.png")
    if not abs(args.angle) <= 180:
        parser.error(f"--angle must be from -180 to 180, got {args.angle}")
    return args


def main() -> None:
    args = parse_arguments()
    device = choose_device(args.device)
    try:
        path = args.scan or default_scan_path()
        loaded = load_scan(path, args.key, args.spacing)
    except ScanError as error:
        sys.exit(f"Cannot use {args.scan or 'the default scan'}: {error}")
    scan = Scan(loaded.voxels.to(device), loaded.spacing)
    print(f"{path.name}: {' x '.join(map(str, scan.voxels.shape))} voxels, on {device}")

    truth = math.radians(args.angle) * AXIS
    voxel_centres = lattice(*scan.voxels.shape, device=device)
    copy = myop.trilinear_grid(scan.voxels[..., None], rotate(voxel_centres, -truth, scan), "border").view_as(
        scan.voxels
    )
    points = voxel_centres[
        torch.linspace(0, len(voxel_centres) - 1, POINTS, dtype=torch.float64).long().unique()
    ]

    history = register(scan, copy, points, with_myop, "myop")
    theirs = register(scan, copy, points, with_grid_sample, "grid_sample")
    print(f"\nThe copy was turned by {args.angle:.2f} degrees.")
    print(f"{'':<22}{'recovered angle':>16}{f'{len(points):,} samples + gradient':>30}")
    for name, sample, found in [
        ("myop.trilinear_grid", with_myop, history[-1]),
        ("grid_sample", with_grid_sample, theirs[-1]),
    ]:
        degrees = math.copysign(math.degrees(found.norm()), found @ AXIS)
        print(f"{name:<22}{degrees:>16.2f}{sampling_ms(sample, copy, rotate(points, found, scan)):>27.2f} ms")
    if math.degrees((history[-1] - truth).norm()) > 1:
        print("That is more than a degree from the true rotation: the descent found a local minimum.")

    draw(scan, copy, history, args.angle, args.out)
    print(f"Wrote {args.out}")


if __name__ == "__main__":
    main()
