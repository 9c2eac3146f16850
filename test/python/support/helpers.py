import contextlib
import io
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import compute_sanitizer
from myop import _library

ROOT = Path(__file__).resolve().parents[3]
BUILT_WITH_CUDA = bool(_library.build_info().cuda_architectures)
HAS_CUDA = BUILT_WITH_CUDA and torch.cuda.is_available()
NEEDS_CUDA = pytest.mark.skipif(not HAS_CUDA, reason="needs a GPU and a CUDA build")
HAS_TORCHSCRIPT = hasattr(torch.jit, "load")
NEEDS_TORCHSCRIPT = pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this torch has no TorchScript")

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]

# For the 16-bit types this is one rounding, so arithmetic in them would fail.
_TOLERANCES = {
    torch.float64: 1e-12,
    torch.float32: 1e-5,
    torch.float16: 2**-11 + 1e-5,
    torch.bfloat16: 2**-8 + 1e-5,
}


def dtype_name(dtype):
    return str(dtype).removeprefix("torch.")


def load_case(data_folder, name, device):
    """What an original extension returned, with its inputs."""
    with np.load(data_folder / "conformance" / f"{name}.npz") as file:
        return {key: torch.from_numpy(file[key]).to(device) for key in file}


def state_in(case, prefix):
    return {key.removeprefix(prefix): value for key, value in case.items() if key.startswith(prefix)}


def placed(arguments, device, dtype=torch.float32):
    return {name: t.to(device, dtype if t.is_floating_point() else None) for name, t in arguments.items()}


def assert_close(actual, expected, precision=None, roundings=1):
    """No element is further off than the type's tolerance times the largest expected value."""
    if not actual.is_floating_point():
        return torch.testing.assert_close(actual.cpu(), expected.cpu())
    expected = expected.detach().cpu().double()
    scale = float(expected.nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0
    coarsest = max(actual.dtype, precision or actual.dtype, key=_TOLERANCES.get)
    tolerance = _TOLERANCES[coarsest] * (roundings if coarsest.itemsize == 2 else 1)
    # A softmax's gradients are differences of terms of 1 or 2, whose errors remain where the terms cancel.
    min_scale = 0.1 if roundings == 1 else 2
    return torch.testing.assert_close(
        actual.detach().cpu().double(),
        expected,
        rtol=0,
        atol=tolerance * max(scale, min_scale),
        equal_nan=True,
    )


def assert_equal(actual, expected):
    """Two lists of as many tensors, with the same types and values."""
    assert len(actual) == len(expected) > 0
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.dtype == theirs.dtype
        assert torch.equal(ours, theirs)


def as_leaves(tensors, wanted=True):
    """Detached, and in need of a gradient if they are floating."""
    return [t.detach().requires_grad_(wanted and t.is_floating_point()) for t in tensors]


def in_float64(tensors):
    return [t.cpu().double() if t.is_floating_point() else t.cpu() for t in tensors]


def gradients(outputs, inputs, grads, create_graph=False):
    """To the floating inputs, with zeros wherever an output does not depend on one."""
    inputs = [tensor for tensor in inputs if tensor.is_floating_point()]
    pairs = [(out, grad) for out, grad in zip(outputs, grads, strict=True) if out.requires_grad]
    if not pairs:
        return [torch.zeros_like(tensor) for tensor in inputs]
    outputs, grads = zip(*pairs, strict=True)
    return torch.autograd.grad(outputs, inputs, grads, create_graph=create_graph, materialize_grads=True)


def noise_like(tensors, seed):
    """Random values that every floating type holds exactly, fixed by the shapes and the seed."""
    generator = torch.Generator().manual_seed(seed)
    return [(torch.randint(-32, 33, t.shape, generator=generator) / 32).to(t) for t in tensors]


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def derivatives(function, inputs, order):
    """The results of function(*inputs), then its gradients, then theirs, up to `order`, as one flat list."""
    leaves = as_leaves(inputs, order > 0)
    outputs = as_tuple(function(*leaves))
    found = list(outputs)
    for level in range(order):
        grads = as_leaves(noise_like(outputs, seed=level), level + 1 < order)
        outputs = gradients(outputs, leaves, grads, create_graph=level + 1 < order)
        found += outputs
        leaves = leaves + grads
    return [t.detach() for t in found]


def assert_matches_float64(function, reference, inputs, order, roundings=1):
    actual = derivatives(function, inputs, order)
    expected = derivatives(reference, in_float64(inputs), order)
    # A float64 gradient to the geometry is only as precise as the arithmetic on the features.
    precision = torch.float64 if actual[0].dtype == torch.float64 else torch.float32
    if roundings > 1:
        precision = actual[0].dtype
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, theirs, precision, roundings)


@contextlib.contextmanager
def deterministic(wanted=True):
    """This mode also fills new tensors with NaN, which exposes an element that a kernel does not write."""
    torch.use_deterministic_algorithms(wanted)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@contextlib.contextmanager
def tf32():
    """As torch has it by default. The tests turn it off."""
    torch.backends.cudnn.allow_tf32 = True
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = False


def has_tensor_cores():
    """Whether both the GPU and the code that it runs are for sm_80 or later."""
    only_75 = re.fullmatch(r"(75[-\w]*;?)+", _library.build_info().cuda_architectures)
    return torch.cuda.get_device_capability() >= (8, 0) and not only_75


def launched_kernels(function):
    """Their names, as one string."""
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True
    ) as profile:
        function()
        torch.cuda.synchronize()
    if compute_sanitizer.TOOL:
        pytest.skip("torch's profiler sees no kernel under compute-sanitizer")
    return " ".join(event.name for event in profile.events())


def reloaded_script(function):
    """Scripted, saved and loaded. The test is skipped on a torch that cannot."""
    if not HAS_TORCHSCRIPT:
        pytest.skip(NEEDS_TORCHSCRIPT.kwargs["reason"])
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(function), file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


def run(*command, cwd=None, input=None, **environment):
    """Runs a program that must succeed, and returns what it printed."""
    result = subprocess.run(
        [str(word) for word in command],
        cwd=cwd,
        env=os.environ | environment,
        input=input,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def run_python(*arguments, **keywords):
    return run(sys.executable, *arguments, **keywords)
