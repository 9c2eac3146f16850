"""The memory of window_attention follows the points, and not the pairs."""

import torch

import myop
from attention import inputs
from bench.timing import peak_bytes
from helpers import as_leaves, assert_close, gradients, placed


def step_and_peak(arguments, device):
    arguments = dict(zip(arguments, as_leaves(placed(arguments, device).values()), strict=True))
    results = []

    def step():
        out = myop.window_attention(**arguments)
        results.extend([out.detach(), *gradients([out], arguments.values(), [torch.ones_like(out)])])

    return results, peak_bytes(step, device)


def test_ten_times_the_points(device):
    small, large = (
        step_and_peak(inputs.windows(inputs.offsets_of([3, 30, 7] * n), 2, 16, 47), device)[1]
        for n in (200, 2000)
    )
    assert large <= 12 * small


def test_one_window_of_20000_points_among_small_ones(device):
    sizes = [2, 5] * 500
    arguments = inputs.windows(
        inputs.offsets_of([*sizes, 20_000, *sizes]), 1, 16, 47, ordered=False, tables="v"
    )
    (out, _, _, grad_v, grad_table), peak = step_and_peak(arguments, device)
    assert peak < 10 * out.nbytes

    # Each query's weights add up to 1, and a few queries can be checked in full.
    torch.testing.assert_close(
        grad_v[3500:23_500].sum(0).cpu(), torch.full((1, 16), 20_000.0), rtol=1e-4, atol=0
    )
    torch.testing.assert_close(grad_table.sum(0).cpu(), torch.full((3, 1, 16), 27_000.0), rtol=1e-4, atol=0)
    q, k, v, bins = (arguments[name][3500:23_500] for name in ("q", "k", "v", "bins"))
    entries = (bins[::5000, None] - bins + 23).clamp(0, 46)
    values = v[:, 0] + arguments["table_v"][entries, torch.arange(3), 0].sum(2)
    weights = (q[::5000, 0] @ k[:, 0].T / 4).softmax(1)
    assert_close(out[3500:23_500:5000, 0], (weights[..., None] * values).sum(1), roundings=4)
