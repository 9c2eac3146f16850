"""Common rules: types, gradients, layouts, sizes, bad values and repeatability."""

import math

import pytest
import torch

from helpers import (
    FLOATS,
    as_tuple,
    assert_close,
    assert_matches_float64,
    derivatives,
    deterministic,
    dtype_name,
    gradients,
    noise_like,
)
from operators import for_rows

pytestmark = pytest.mark.kernel
for_floats = pytest.mark.parametrize("dtype", FLOATS, ids=dtype_name)


def _first_order_if_rounded(row, dtype):
    # A second derivative sums several terms that have each been rounded to 16 bits.
    return min(row.order, 1) if dtype.itemsize == 2 else row.order


@for_rows()
@for_floats
@pytest.mark.parametrize("count", [1, 37, 5000])
def test_matches_the_float64_reference(row, device, dtype, count):
    inputs = row.inputs(device, dtype, count)
    assert as_tuple(row.call(*inputs))[0].dtype == dtype
    assert_matches_float64(row.call, row.reference, inputs, _first_order_if_rounded(row, dtype))


@for_rows(lambda row: row.order == 2)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=dtype_name)
def test_second_order_in_16_bits(row, device, dtype):
    inputs = row.inputs(device, dtype)
    expected = derivatives(row.reference, [t.cpu().double() for t in inputs], 2)
    for ours, theirs in zip(derivatives(row.call, inputs, 2), expected, strict=True):
        assert (ours.cpu() - theirs).norm() <= torch.finfo(dtype).eps * theirs.norm()


@for_rows(lambda row: row.geometry)
@for_floats
@pytest.mark.parametrize("geometry_dtype", FLOATS, ids=dtype_name)
def test_geometry_keeps_its_own_type(row, device, dtype, geometry_dtype):
    inputs = row.inputs(device, dtype, geometry_dtype=geometry_dtype)
    assert_matches_float64(row.call, row.reference, inputs, min(row.order, 1))


@for_rows()
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=dtype_name)
def test_autocast_changes_nothing(row, device, dtype):
    inputs = row.inputs(device, dtype)
    with torch.autocast(device.type, torch.bfloat16):
        lowered = row.call(*inputs)
    torch.testing.assert_close(lowered, row.call(*inputs), rtol=0, atol=0)


@for_rows(lambda row: row.order > 0)
def test_gradcheck(row, device):
    inputs = [t.requires_grad_() for t in row.inputs(device, torch.float64, count=5)]
    assert torch.autograd.gradcheck(row.call, inputs, nondet_tol=1e-12, fast_mode=True)
    if row.order == 2:
        assert torch.autograd.gradgradcheck(row.call, inputs, nondet_tol=1e-12, fast_mode=True)


@for_rows(lambda row: row.order > 0)
def test_each_gradient_alone(row, device):
    inputs = row.inputs(device)
    together = derivatives(row.call, inputs, 1)[-len(inputs) :]
    for index, expected in enumerate(together):
        leaves = [t.detach().requires_grad_(i == index) for i, t in enumerate(inputs)]
        outputs = as_tuple(row.call(*leaves))
        assert_close(gradients(outputs, [leaves[index]], noise_like(outputs, seed=0))[0], expected)


def _reversed_strides(tensor):
    backwards = list(reversed(range(tensor.dim())))
    return tensor.permute(backwards).contiguous().permute(backwards)


def _with_gaps(tensor):
    return torch.stack([tensor, torch.full_like(tensor, math.nan)], -1)[..., 0]


def _offset_by(elements):
    return lambda tensor: torch.cat([tensor.new_full([elements], math.nan), tensor.flatten()])[
        elements:
    ].view(tensor.shape)


LAYOUTS = {
    "reversed": _reversed_strides,
    "gaps": _with_gaps,
    "offset1": _offset_by(1),
    "offset2": _offset_by(2),
    "expanded_first": lambda tensor: tensor[:1].expand_as(tensor),
    "expanded_last": lambda tensor: tensor[..., :1].expand_as(tensor),
}


@for_rows()
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=dtype_name)
def test_any_layout_gives_the_result_of_a_copy(row, device, layout, dtype):
    def run(arrange):
        inputs = [arrange(t).detach().requires_grad_() for t in originals]
        before = [t.detach().clone() for t in inputs]
        outputs = as_tuple(row.call(*inputs))
        grads = gradients(outputs, inputs, [arrange(grad) for grad in noise_like(outputs, seed=0)])
        assert all(map(torch.equal, inputs, before)), "an input was written"
        return outputs, grads

    originals = row.inputs(device, dtype)
    outputs, grads = run(LAYOUTS[layout])
    expected_outputs, expected_grads = run(
        lambda t: LAYOUTS[layout](t).clone(memory_format=torch.contiguous_format)
    )
    assert all(map(torch.equal, outputs, expected_outputs))
    torch.testing.assert_close(grads, expected_grads, rtol=2 * torch.finfo(dtype).eps, atol=2e-5)


@for_rows()
def test_no_points(row, device):
    with deterministic():
        assert_matches_float64(row.call, row.reference, row.inputs(device, count=0), row.order)


@for_rows()
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 1e30, -3e38])
def test_a_wild_value_stays_where_the_reference_keeps_it(row, device, value):
    for index in range(len(row.make(1))):
        inputs = row.inputs(device)
        tame = as_tuple(row.reference(*(t.double() for t in inputs)))
        inputs[index].view(-1)[::50] = value
        wild = as_tuple(row.reference(*(t.double() for t in inputs)))
        for ours, before, after in zip(derivatives(row.call, inputs, row.order), tame, wild, strict=False):
            assert_close(ours[before == after], before[before == after])


@for_rows()
def test_results_repeat_bit_for_bit(row, device):
    inputs = row.inputs(device, count=20_000)
    assert all(map(torch.equal, as_tuple(row.call(*inputs)), as_tuple(row.call(*inputs))))
    with deterministic():
        first, second = (derivatives(row.call, inputs, row.order) for _ in range(2))
        assert_matches_float64(row.call, row.reference, row.inputs(device, count=300), row.order)
    assert all(map(torch.equal, first, second))


@for_rows()
def test_results_do_not_depend_on_the_threads(row):
    inputs = row.inputs("cpu", count=20_000)
    original = torch.get_num_threads()
    results = []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(derivatives(row.call, inputs, row.order))
    finally:
        torch.set_num_threads(original)
    assert all(map(torch.equal, *results))
