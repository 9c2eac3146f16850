"""Damaged calls of every operator, the private ones too, end in a result or in an error that names myop.

The calls start as those that the rows make, forward and backward. MYOP_FUZZ_CASES sets how many are tried.
"""

import os
import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import myop
from damage import damaged, describe, moved, tensors_in
from helpers import as_tuple, derivatives
from operators import TABLE, for_rows
from row import changed

pytestmark = pytest.mark.kernel

CASES = int(os.environ.get("MYOP_FUZZ_CASES", "100"))
TOO_LARGE = ("can't allocate memory", "out of memory", "Storage size calculation overflowed", "overflow")


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, overload, types, args=(), kwargs=None):
        if overload.namespace == "myop":
            defaults = [argument.default_value for argument in overload._schema.arguments[len(args) :]]
            self.calls[overload] = tree_map_only(torch.Tensor, torch.Tensor.detach, [*args, *defaults])
        return overload(*args, **(kwargs or {}))


def calls_of(row):
    with Recorder() as recorder:
        for order in range(row.order + 1):
            derivatives(row.call, row.inputs("cpu", count=11), order)
    return recorder.calls


def attempt(overload, arguments):
    """The results, or None if the call is refused as it should be."""
    try:
        return as_tuple(overload(*arguments))
    except (RuntimeError, IndexError) as error:
        if not str(error).startswith("myop::") and not any(words in str(error) for words in TOO_LARGE):
            raise
    return None


def layouts(results):
    return [(result.shape, result.dtype) for result in tree_leaves(results)]


def check(overload, arguments, device):
    tensors = tensors_in(arguments)
    before = [tensor.clone() for tensor in tensors]
    results = attempt(overload, arguments)
    torch.testing.assert_close(tensors, before, rtol=0, atol=0, equal_nan=True)
    # On CUDA a bad index ends the process, so only calls that the CPU takes go there.
    if results is None:
        return False
    if device.type == "cuda":
        assert layouts(as_tuple(overload(*moved(arguments, device)))) == layouts(results)
        torch.cuda.synchronize()
    elif torch.Tag.dynamic_output_shape not in overload.tags:
        assert layouts(as_tuple(overload(*moved(arguments, "meta")))) == layouts(results)
    return True


@for_rows()
def test_damaged_calls(row, device):
    for overload, arguments in calls_of(row).items():
        taken = 0
        for case in range(CASES):
            torch.manual_seed(case)
            wrong = damaged(overload._schema, arguments, random.Random(f"{row} {overload} {case}"))
            if not tensors_in(wrong):  # the dispatcher refuses such a call itself
                continue
            try:
                taken += check(overload, wrong, device)
            except Exception as error:
                raise AssertionError(f"case {case}: {overload}({describe(wrong)})") from error
        assert 0 < taken < CASES, f"{overload} should take some of these calls and refuse others"


def test_the_rows_reach_every_operator():
    registered = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("myop::")}
    reached = {overload.name() for row in TABLE for overload in calls_of(row)}
    # The first two take no tensor, and the others only hand their arguments on.
    assert registered - reached == {
        "myop::_cpu_isa",
        "myop::_hash_rows",
        "myop::march_rays.whole_far",
        "myop::_padded_voxels",
    }


def _of_length(tensor, dims, growth):
    sizes = [size + growth[dim] if dim in dims else size for dim, size in enumerate(tensor.shape)]
    return tensor[tuple(slice(1) if dim in dims else slice(None) for dim in range(tensor.dim()))].expand(
        sizes
    )


@for_rows()
def test_a_size_that_cannot_be_allocated(row, device):
    """Expanded inputs cost nothing, and ask for results of many petabytes."""
    inputs = row.inputs(device)
    expected = row.call(*inputs)
    huge = []
    for tensor, larger in zip(inputs, row.make(38).values(), strict=True):
        growth = [2**52 * (b - a) for a, b in zip(tensor.shape, larger.shape, strict=True)]
        huge.append(_of_length(tensor, [dim for dim, more in enumerate(growth) if more], growth))
    if row.name in ("distortion_loss", "accumulate_rays"):  # whose small results let them check offsets
        huge[-1] = changed(huge[-1], -1, len(huge[0]))
    with pytest.raises(RuntimeError, match=r"can't allocate memory|out of memory|must have .*2\^3[01]"):
        row.call(*huge)
    torch.testing.assert_close(row.call(*inputs), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "search",
    [
        lambda points, k: myop.farthest_point_sample(points, k),
        lambda points, k: myop.knn(points, points, k)[1],
        lambda points, k: myop.ball_query(points, points, 1.0, k),
    ],
    ids=["farthest_point_sample", "knn", "ball_query"],
)
def test_a_count_that_cannot_be_allocated(search, device):
    points = torch.zeros(1, 2, 3, device=device)
    with pytest.raises(RuntimeError, match=r"can't allocate memory|out of memory"):
        search(points, 2**56)
    assert search(points, 3).flatten()[:3].tolist() == [0, 1, -1]
