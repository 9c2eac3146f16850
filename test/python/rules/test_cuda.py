"""Common rules: streams, graph capture and host synchronisation."""

import contextlib
import dataclasses

import pytest
import torch

import myop
from depth.rows import convolution_row
from helpers import (
    NEEDS_CUDA,
    as_leaves,
    as_tuple,
    assert_close,
    deterministic,
    gradients,
    has_tensor_cores,
    launched_kernels,
    tf32,
)
from operators import TABLE, for_rows

pytestmark = NEEDS_CUDA


def step(row, inputs):
    """Forward and backward, with nothing from the host."""
    leaves = as_leaves(inputs, row.order > 0)
    outputs = as_tuple(row.call(*leaves))
    return [*outputs, *gradients(outputs, leaves, [out.detach() for out in outputs])]


def assert_all_close(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        # Atomics may round a 16-bit gradient either way.
        assert_close(ours, theirs, roundings=2 if ours.itemsize == 2 else 1)


@pytest.fixture(params=["float32", "tf32", "bfloat16"])
def dtype(request):
    """The convolution takes tensor cores in the last two."""
    with tf32() if request.param == "tf32" else contextlib.nullcontext():
        yield torch.bfloat16 if request.param == "bfloat16" else torch.float32


# Beside the table's small layers: one that takes split-K, and one that is not transposed first.
WIDE = convolution_row("wide", 256, 64, (3, 3), padding=[1, 1])
CHANNELS_LAST = dataclasses.replace(
    WIDE,
    variant="channels_last",
    make=lambda n: {
        name: t.contiguous(memory_format=torch.channels_last) if name == "input" else t
        for name, t in WIDE.make(n).items()
    },
)
ROWS = [*TABLE, WIDE, CHANNELS_LAST]


@pytest.mark.parametrize("row", [WIDE, CHANNELS_LAST], ids=str)
def test_these_rows_reach_the_tensor_cores(row, dtype):
    inputs = row.inputs("cuda", dtype)
    launched = launched_kernels(lambda: step(row, inputs))
    expected = has_tensor_cores() and (dtype == torch.bfloat16 or torch.backends.cudnn.allow_tf32)
    for kernel in ("implicit_gemm_kernel", "split_k_reduce_kernel", "wgrad_kernel"):
        assert (kernel in launched) == expected, launched


@pytest.mark.parametrize("row", ROWS, ids=str)
def test_side_stream_behind_a_slow_kernel(row, dtype):
    real = row.inputs("cuda", dtype)
    expected = step(row, real)
    inputs = row.inputs("cuda", dtype)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # Loading a kernel or growing the stream's memory pool may synchronise, and hide a wrong stream.
        step(row, inputs)
        torch.cuda._sleep(50_000_000)
        torch._foreach_copy_(inputs, real)
        actual = step(row, inputs)
    torch.cuda.synchronize()
    assert_all_close(actual, expected)


@pytest.mark.parametrize("row", [row for row in ROWS if not row.sync], ids=str)
@pytest.mark.parametrize("mode", [contextlib.nullcontext, deterministic], ids=["fast", "deterministic"])
def test_graph_replays_on_new_data(row, mode, dtype):
    inputs = row.inputs("cuda", dtype, count=1000)
    graph = torch.cuda.CUDAGraph()
    with mode():
        step(row, inputs)
        with torch.cuda.graph(graph):
            results = step(row, inputs)
    torch._foreach_copy_(inputs, row.inputs("cuda", dtype, count=1000))
    graph.replay()
    assert_all_close(results, step(row, inputs))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@for_rows()
def test_a_device_that_is_not_current(row):
    inputs = row.inputs("cuda:1")
    assert_all_close(step(row, inputs), step(row, [t.cpu() for t in inputs]))
    assert torch.cuda.current_device() == 0


def test_a_sort_on_busy_streams():
    """A stream's scratch memory holds another cloud's sort, which a block that runs ahead would read."""
    clouds = [torch.rand(150_000, 3) for _ in range(3)]
    cases = [(xyz.cuda(), myop.window_partition(xyz, None, [0.02] * 3)[0].cuda()) for xyz in clouds]
    streams = [torch.cuda.Stream() for _ in range(4)]
    torch.cuda.synchronize()
    same = []
    for turn in range(2000):
        xyz, expected = cases[turn % len(cases)]
        with torch.cuda.stream(streams[turn % len(streams)]):
            same.append((myop.window_partition(xyz, None, [0.02] * 3)[0] == expected).all())
    torch.cuda.synchronize()
    assert torch.stack(same).all()
