"""Common rules: types, gradients, layouts, sizes, bad values and repeatability."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from helpers import (
    FLOATS,
    as_leaves,
    as_tuple,
    assert_close,
    assert_equal,
    assert_matches_float64,
    derivatives,
    deterministic,
    dtype_name,
    gradients,
    in_float64,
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
    result = as_tuple(row.call(*inputs))[0]
    has_features = set(row.floats) > set(row.geometry) and not row.promotes
    expected = dtype if has_features else torch.promote_types(dtype, torch.float32)
    promised = as_tuple(row.reference(*in_float64(row.inputs("cpu", count=1))))[0]
    assert result.dtype == (expected if promised.is_floating_point() else promised.dtype)
    assert_matches_float64(
        row.call, row.reference, inputs, _first_order_if_rounded(row, dtype), row.roundings
    )


@for_rows(lambda row: row.indices)
def test_indices_may_be_int32(row, device):
    assert_matches_float64(
        row.call, row.reference, row.inputs(device, index_dtype=torch.int32), row.order, row.roundings
    )


@for_rows(lambda row: row.order == 2)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=dtype_name)
def test_second_order_in_16_bits(row, device, dtype):
    inputs = row.inputs(device, dtype)
    expected = derivatives(row.reference, in_float64(inputs), 2)
    for ours, theirs in zip(derivatives(row.call, inputs, 2), expected, strict=True):
        assert (ours.cpu() - theirs).norm() <= row.roundings * torch.finfo(dtype).eps * theirs.norm()


@for_rows(lambda row: row.geometry)
@for_floats
@pytest.mark.parametrize("geometry_dtype", FLOATS, ids=dtype_name)
def test_geometry_keeps_its_own_type(row, device, dtype, geometry_dtype):
    inputs = row.inputs(device, dtype, geometry_dtype=geometry_dtype)
    assert_matches_float64(row.call, row.reference, inputs, min(row.order, 1), row.roundings)


@for_rows()
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=dtype_name)
def test_autocast_lowers_only_what_it_should(row, device, dtype):
    arguments = row.arguments(device, dtype)
    with torch.autocast(device.type, torch.bfloat16):
        lowered = row.call(*arguments.values())
    for name in row.floats if row.lowered else ():
        arguments[name] = arguments[name].to(torch.bfloat16 if name in row.lowered else torch.float32)
    arguments |= {name: arguments[name].float() for name in row.widened}
    torch.testing.assert_close(lowered, row.call(*arguments.values()), rtol=0, atol=0)


@for_rows(lambda row: row.order > 0)
def test_gradcheck(row, device):
    inputs = as_leaves(row.inputs(device, torch.float64, count=5))
    inputs = [t.detach() if name in row.stepwise else t for name, t in zip(row.names, inputs, strict=True)]
    assert torch.autograd.gradcheck(row.call, inputs, nondet_tol=1e-12, fast_mode=True)
    if row.order == 2:
        assert torch.autograd.gradgradcheck(row.call, inputs, nondet_tol=1e-12, fast_mode=True)


@for_rows(lambda row: row.order == 0)
def test_results_without_a_gradient_require_none(row, device):
    assert not any(out.requires_grad for out in as_tuple(row.call(*as_leaves(row.inputs(device)))))


@for_rows(lambda row: row.order == 1)
def test_second_order_raises(row, device):
    with pytest.raises(RuntimeError, match=r"derivative for myop::_\w+ is not implemented"):
        derivatives(row.call, row.inputs(device), 2)


@for_rows(lambda row: row.order > 0)
def test_each_gradient_alone(row, device):
    arguments = row.arguments(device)
    together = derivatives(row.call, arguments.values(), 1)[-len(row.floats) :]
    for wanted, expected in zip(row.floats, together, strict=True):
        leaves = {name: t.detach().requires_grad_(name == wanted) for name, t in arguments.items()}
        outputs = as_tuple(row.call(*leaves.values()))
        assert_close(gradients(outputs, [leaves[wanted]], noise_like(outputs, seed=0))[0], expected)


def _reversed_strides(tensor):
    backwards = list(reversed(range(tensor.dim())))
    return tensor.permute(backwards).contiguous().permute(backwards)


def _poison(tensor, shape):
    return tensor.new_full(shape, math.nan if tensor.is_floating_point() else -(2**30))


def _with_gaps(tensor):
    return torch.stack([tensor, _poison(tensor, tensor.shape)], -1)[..., 0]


def _offset_by(elements):
    return lambda tensor: torch.cat([_poison(tensor, [elements]), tensor.flatten()])[elements:].view(
        tensor.shape
    )


def _expanded(part):
    """Indices are left alone, since one repeated value would seldom be valid."""
    return lambda tensor: tensor[part].expand_as(tensor) if tensor.is_floating_point() else tensor


LAYOUTS = {
    "reversed": _reversed_strides,
    "gaps": _with_gaps,
    "offset1": _offset_by(1),
    "offset2": _offset_by(2),
    "negated": lambda tensor: tensor if tensor.dtype == torch.bool else torch._neg_view(-tensor),
    "expanded_first": _expanded(slice(1)),
    "expanded_last": _expanded((..., slice(1))),
}


@for_rows()
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=dtype_name)
def test_any_layout_gives_the_result_of_a_copy(row, device, layout, dtype):
    def run(arrange):
        inputs = as_leaves(
            t if name in row.checked and layout.startswith("expanded") else arrange(t)
            for name, t in originals.items()
        )
        before = [t.detach().clone() for t in inputs]
        outputs = as_tuple(row.call(*inputs))
        grads = gradients(outputs, inputs, [arrange(grad) for grad in noise_like(outputs, seed=0)])
        assert_equal(inputs, before)  # none was written
        return outputs, grads

    originals = row.arguments(device, dtype)
    outputs, grads = run(LAYOUTS[layout])
    expected_outputs, expected_grads = run(
        lambda t: LAYOUTS[layout](t).clone(memory_format=torch.contiguous_format)
    )
    assert_equal(outputs, expected_outputs)
    torch.testing.assert_close(grads, expected_grads, rtol=2 * torch.finfo(dtype).eps, atol=2e-5)


@for_rows()
def test_no_points(row, device):
    with deterministic():
        assert_matches_float64(row.call, row.reference, row.inputs(device, count=0), row.order)


def _unchanged(tame, *others):
    """For each result and gradient, where all the others equal the tame one."""
    return [
        torch.stack([t == before for t in rest]).all(0) for before, *rest in zip(tame, *others, strict=True)
    ]


@for_rows(lambda row: row.floats)
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 1e30, -3e38])
def test_a_wild_value_stays_where_the_reference_keeps_it(row, device, value):
    def with_value(name, number):
        wild = arguments[name].clone()
        wild.view(-1)[:: max(50, wild.numel() // 4)] = number
        return list((arguments | {name: wild}).values())

    def exact(inputs):
        return derivatives(row.reference, in_float64(inputs), row.order)

    arguments = row.arguments(device)
    tame = exact(arguments.values())
    results = len(as_tuple(row.call(*arguments.values())))
    for name in (name for name in row.floats if name not in row.checked):
        found, wild = (
            derivatives(row.call, with_value(name, value), row.order),
            exact(with_value(name, value)),
        )
        assert [t.shape for t in found] == [t.shape for t in wild]
        if row.sync:
            for ours, expected in zip(found, wild, strict=True):
                assert_close(ours, expected)
        if row.sync or name in row.finite:
            continue

        kept = _unchanged(tame, wild)
        for ours, before, where in zip(found[:results], tame[:results], kept[:results], strict=True):
            assert_close(ours.cpu()[where], before[where])
        if name in row.spreads or row.order == 0:
            continue

        # 0 times NaN may spoil a gradient of a point whose own result is spoilt, and any row of a table's.
        kept = _unchanged(tame, wild, exact(with_value(name, math.nan)))
        sound_points = kept[0].reshape(len(kept[0]), -1).all(1)
        inputs_of = [*row.floats, *[None] * len(found)]
        for i, (ours, before, where) in enumerate(
            zip(found[results:], tame[results:], kept[results:], strict=True)
        ):
            if len(where) == len(sound_points):
                where[~sound_points] = False
            if inputs_of[i] not in row.finite:
                assert_close(ours.cpu()[where], before[where])


@for_rows()
def test_results_repeat_bit_for_bit(row, device):
    inputs = row.inputs(device, count=20_000)
    assert_equal(as_tuple(row.call(*inputs)), as_tuple(row.call(*inputs)))
    with deterministic():
        first, second = (derivatives(row.call, inputs, row.order) for _ in range(2))
        assert_matches_float64(row.call, row.reference, row.inputs(device, count=300), row.order)
    assert_equal(first, second)


@for_rows()
def test_results_do_not_depend_on_the_threads(row):
    inputs = row.inputs("cpu", count=20_000)
    original = torch.get_num_threads()
    results = []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            # Its second order is left to BLAS.
            results.append(derivatives(row.call, inputs, 1 if row.name == "fused_mlp" else row.order))
    finally:
        torch.set_num_threads(original)
    assert_equal(*results)


@for_rows(lambda row: row.order > 0)
def test_checkpointing(row, device):
    inputs = row.inputs(device)
    again = derivatives(lambda *args: checkpoint(row.call, *args, use_reentrant=False), inputs, 1)
    for ours, plain in zip(again, derivatives(row.call, inputs, 1), strict=True):
        assert_close(ours, plain)


@for_rows()
def test_calls_from_several_threads(row, device):
    def work(inputs):
        return derivatives(row.call, inputs, min(row.order, 1))

    jobs = [row.inputs(device, count=count) for count in (37, 2000) * 4]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, jobs))
    for inputs, actual in zip(jobs, results, strict=True):
        for ours, alone in zip(actual, work(inputs), strict=True):
            assert_close(ours, alone)
