"""Rays so uneven that a GPU shares them among its warps in another way."""

import itertools

import pytest
import torch

import myop
from helpers import NEEDS_CUDA, assert_close, derivatives, deterministic, dtype_name, in_float64
from render.test_volume_render import packed

pytestmark = pytest.mark.kernel

COUNTS = {
    "one": [140_001],
    "few": [3, 0, 70_003, 128, 65_536, 0, 1000, 5],
    "together": [0] * 70
    + [4096] * 3
    + [0, 0, 9001, 1, 4095, 0]
    + [700] * 50
    + [0, 2] * 20_000
    + [9000, 0, 0],
}


def halves(sigmas, colors, t_starts, t_ends, offsets):
    weights, transmittance = myop.alpha_weights(sigmas / 300, offsets)
    return myop.accumulate_rays(weights, colors, offsets), weights, transmittance


def distortion(sigmas, colors, t_starts, t_ends, offsets):
    return myop.distortion_loss(sigmas / 300, t_starts, t_ends, offsets)


@NEEDS_CUDA
@pytest.mark.parametrize("counts", COUNTS.values(), ids=COUNTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=dtype_name)
@pytest.mark.parametrize(
    ("function", "channels"),
    [
        *itertools.product([myop.volume_render, halves], [1, 2, 3, 4, 5]),
        (myop.volume_render, 8),
        (distortion, 1),
    ],
)
def test_uneven_rays_on_cuda(counts, dtype, function, channels):
    """Against the CPU, since the references would pad every ray to the longest."""
    inputs = packed(counts, channels, "cuda", dtype)
    with deterministic():
        found = derivatives(function, inputs, 1)
    for ours, expected in zip(found, derivatives(function, in_float64(inputs), 1), strict=True):
        assert_close(ours, expected, torch.float32)
