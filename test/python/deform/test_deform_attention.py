"""deform_attention against its definition by grid_sample."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import myop
from bench.deform import grid_sample_attention
from deform.rows import attention_arguments
from helpers import (
    FLOATS,
    assert_close,
    assert_equal,
    assert_matches_float64,
    derivatives,
    deterministic,
    dtype_name,
    placed,
)
from myop import reference

pytestmark = pytest.mark.kernel


def by_grid_sample(value, shapes, locations, weights):
    return grid_sample_attention(value, shapes.tolist(), locations, weights)


@given(
    sizes=st.tuples(st.integers(1, 3), st.integers(1, 70), st.integers(1, 5), st.integers(1, 72)),
    shapes=st.lists(st.tuples(st.integers(1, 12), st.integers(1, 12)), min_size=1, max_size=5),
    points=st.integers(1, 9),
    dtype=st.sampled_from([torch.float32, torch.float64]),
)
def test_equals_the_grid_sample_form(device, sizes, shapes, points, dtype):
    torch.manual_seed(0)
    inputs = list(placed(attention_arguments(*sizes, shapes, points), device, dtype).values())
    assert_matches_float64(myop.deform_attention, by_grid_sample, inputs, 1)


@pytest.mark.parametrize("dtype", FLOATS, ids=dtype_name)
@pytest.mark.parametrize(
    ("sizes", "shapes", "points"),
    [
        ((2, 3000, 8, 32), [(30, 41), (15, 21), (8, 11), (4, 6)], 4),
        ((1, 9, 2, 1025), [(6, 4), (3, 2)], 2),
        ((1, 9, 3, 520), [(6, 4)], 1),
        ((1, 5, 16, 2), [(3, 2)] * 70, 1),
        ((2, 2, 1, 16), [(5, 7)], 1500),
        ((2, 40, 4, 8), [(0, 5), (3, 4), (2, 0)], 2),
    ],
    ids=["detr", "odd head", "wide head", "many levels", "many points", "empty levels"],
)
def test_sizes(device, dtype, sizes, shapes, points):
    inputs = list(placed(attention_arguments(*sizes, shapes, points), device, dtype).values())
    assert_matches_float64(myop.deform_attention, reference.deform_attention, inputs, 1)
    with deterministic():
        assert_matches_float64(myop.deform_attention, reference.deform_attention, inputs, 1)
        assert_equal(*(derivatives(myop.deform_attention, inputs, 1) for _ in range(2)))


@pytest.mark.parametrize(
    ("sizes", "shapes", "points"),
    [
        ((2, 0, 2, 4), [(2, 3)], 2),
        ((2, 3, 2, 0), [(2, 3)], 2),
        ((2, 3, 2, 4), [(2, 3)], 0),
        ((2, 3, 2, 4), [(0, 0)], 2),
    ],
    ids=["queries", "channels", "points", "pixels"],
)
def test_without_any(device, sizes, shapes, points):
    arguments = placed(attention_arguments(*sizes, shapes, points), device)
    with deterministic():
        out, *grads = derivatives(myop.deform_attention, list(arguments.values()), 1)
    assert out.shape == (*sizes[:2], sizes[2] * sizes[3])
    assert not any(tensor.any() for tensor in (out, *grads))


def sample_once(level, points, batch=1):
    locations = (
        torch.tensor(points, device=level.device).view(1, -1, 1, 1, 1, 2).expand(batch, -1, -1, -1, -1, -1)
    )
    value = level.view(1, -1, 1, 1).expand(batch, -1, -1, -1)
    shapes = torch.tensor([level.shape], device=level.device)
    return myop.deform_attention(value, shapes, locations, torch.ones_like(locations[..., 0]))[..., 0]


def test_known_values_in_an_odd_batch(device):
    level = torch.arange(1.0, 9, device=device).view(2, 4)
    points = [
        (0.625, 0.25),
        (0.5, 0.5),
        (0, 0),
        (1.0625, 0.75),
        (math.inf, 0.5),
        (0.5, -3e38),
        (math.nan, 0.5),
    ]
    expected = torch.tensor([3, 4.5, 0.25, 2, 0, 0, math.nan]).expand(67, -1)
    torch.testing.assert_close(sample_once(level, points, 67).cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("autocast", [False, True])
def test_locations_are_not_rounded_to_bfloat16(device, autocast):
    row = (torch.arange(400, device=device) % 2).bfloat16()[None]
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        assert sample_once(row, [(301.5 / 400, 0.5)]).item() == 1


def test_pixel_centres_take_the_cell_of_exact_arithmetic(device):
    """Deformable DETR starts there, where the gradient to a location jumps."""
    arguments = placed(attention_arguments(1, 167, 1, 4, [(1, 167)], 1), device)
    arguments["locations"][..., 0] = ((torch.arange(167) + 0.5) / 167).view(1, -1, 1, 1, 1)
    assert_matches_float64(myop.deform_attention, reference.deform_attention, list(arguments.values()), 1)


def test_an_infinite_location_on_an_empty_level(device):
    shapes = torch.tensor([[0, 3], [1, 1]], device=device)
    value, weights = torch.ones(1, 1, 1, 1, device=device), torch.ones(1, 1, 1, 2, 1, device=device)
    locations = torch.tensor([torch.inf, torch.inf, 0.5, 0.5], device=device).view(1, 1, 1, 2, 1, 2)
    assert myop.deform_attention(value, shapes, locations, weights).item() == 1


def test_float16_sums_of_one_pixel(device):
    value = torch.ones(1, 4, 1, 8, dtype=torch.float16, device=device, requires_grad=True)
    locations = torch.full((1, 4096, 1, 1, 1, 2), 0.25, device=device)
    out = myop.deform_attention(
        value, torch.tensor([[2, 2]], device=device), locations, locations[..., 0] * 4
    )
    assert_close(torch.autograd.grad(out.sum(), value)[0][0, :, 0, 0], torch.tensor([4096.0, 0, 0, 0]))
