"""The options that the examples share: their device, and the picture that they write."""

import argparse
import sys
from pathlib import Path

import torch

import myop


def add_device_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: the GPU, if there is one")


def parse_with_common_options(parser: argparse.ArgumentParser, picture: str) -> argparse.Namespace:
    add_device_option(parser)
    parser.add_argument("--out", type=Path, default=Path(picture), help="the picture to write")
    args = parser.parse_args()
    if not args.out.parent.is_dir() or args.out.suffix.lower() != ".png":
        parser.error(f"--out must name a .png file in a folder that exists, got {args.out}")
    return args


def choose_device(wanted: str | None) -> torch.device:
    try:
        myop.myrelu(torch.ones(1, device=wanted or "cuda"))
    except (RuntimeError, AssertionError) as error:  # no GPU, or torch or myop built without CUDA
        if wanted:
            sys.exit(f"Cannot use {wanted}: {error}")
        return torch.device("cpu")
    return torch.device(wanted or "cuda")
