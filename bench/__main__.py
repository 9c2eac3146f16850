"""Times myop beside the fastest PyTorch forms of the same work."""

import argparse
import dataclasses
import json
import platform
import re
from pathlib import Path

import torch

import myop
from bench import (
    attention,
    boxes,
    depth,
    hash_grid,
    image,
    interpolate,
    overhead,
    points,
    pointwise,
    render,
    timing,
)
from bench.rows import Result, measure

FAMILIES = {
    "attention": attention.rows,
    "boxes": boxes.rows,
    "image": image.rows,
    "points": points.rows,
    "depth": depth.rows,
    "hash_grid": hash_grid.rows,
    "interpolate": interpolate.rows,
    "pointwise": pointwise.rows,
    "render": render.rows,
    "overhead": overhead.rows,
}


def _hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    name = model[1] if model else platform.machine()
    return f"{name}, {torch.get_num_threads()} threads, {torch.ops.myop._cpu_isa()}"


def _line(result: Result) -> str:
    return (
        f"{result.work:<60}{result.step:<20}{result.ms:>9.3f}{result.baseline_ms[result.baseline]:>10.3f}"
        f"{result.speedup:>7.2f}{result.share_of_copy:>6.0%}{result.peak_mib:>6.0f}  {result.baseline}"
        + (f", limit {result.limit_ms:.3f}" if result.limit_ms else "")
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--family", choices=FAMILIES, action="append", help="default: all")
    parser.add_argument("--only", default="", metavar="REGEX", help="rows whose 'work, step' matches")
    parser.add_argument("--out", type=Path, default=Path("build/bench"), help="folder for DEVICE/FAMILY.json")
    args = parser.parse_args()

    device = torch.device(args.device)
    copy_rate = timing.copy_bytes_per_ms(device)
    setting = {
        "hardware": _hardware(device),
        "torch": str(torch.__version__),
        "myop": myop.__version__,
        "copy_gb_per_s": round(copy_rate / 1e6),
    }
    print(", ".join(f"{key}: {value}" for key, value in setting.items()))
    columns = f"{'work':<60}{'step':<20}{'ms':>9}{'baseline':>10}{'ratio':>7}{'copy':>6}{'MiB':>6}"
    print(columns, " fastest baseline")
    for family in args.family or FAMILIES:
        torch.manual_seed(0)
        results = []
        for row in FAMILIES[family](device):
            if re.search(args.only, f"{row.work}, {row.step}"):
                results.append(measure(row, device, copy_rate))
                print(_line(results[-1]), flush=True)
        if results:
            path = args.out / device.type / f"{family}.json"
            path.parent.mkdir(parents=True, exist_ok=True)
            record = {**setting, "rows": [dataclasses.asdict(result) for result in results]}
            path.write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
