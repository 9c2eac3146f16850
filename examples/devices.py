"""The device that an example runs on."""

import sys

import torch

import myop


def choose_device(wanted: str | None) -> torch.device:
    try:
        myop.myrelu(torch.ones(1, device=wanted or "cuda"))
    except (RuntimeError, AssertionError) as error:  # no GPU, or torch or myop built without CUDA
        if wanted:
            sys.exit(f"Cannot use {wanted}: {error}")
        return torch.device("cpu")
    return torch.device(wanted or "cuda")
