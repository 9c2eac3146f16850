import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from myop import _library

ROOT = Path(__file__).resolve().parents[2]
BUILT_WITH_CUDA = bool(_library.build_info().cuda_architectures)
HAS_CUDA = BUILT_WITH_CUDA and torch.cuda.is_available()
NEEDS_CUDA = pytest.mark.skipif(not HAS_CUDA, reason="needs a GPU and a CUDA build")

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


def assert_close(actual, expected, precision=None):
    """No element is further off than the type's tolerance times the greatest expected value."""
    expected = expected.detach().cpu().double()
    scale = float(expected.nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0
    tolerance = max(_TOLERANCES[actual.dtype], _TOLERANCES[precision or actual.dtype])
    torch.testing.assert_close(
        actual.detach().cpu().double(), expected, rtol=0, atol=tolerance * max(scale, 0.1), equal_nan=True
    )


def gradients(outputs, inputs, grads, create_graph=False):
    """Like torch.autograd.grad, with zeros wherever an output does not depend on an input."""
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
    leaves = [t.detach().requires_grad_(order > 0) for t in inputs]
    outputs = as_tuple(function(*leaves))
    found = list(outputs)
    for level in range(order):
        grads = [grad.requires_grad_(level + 1 < order) for grad in noise_like(outputs, seed=level)]
        outputs = gradients(outputs, leaves, grads, create_graph=level + 1 < order)
        found += outputs
        leaves = leaves + grads
    return [t.detach() for t in found]


def assert_matches_float64(function, reference, inputs, order):
    actual = derivatives(function, inputs, order)
    expected = derivatives(reference, [t.cpu().double() for t in inputs], order)
    # A float64 gradient to the geometry is only as precise as the arithmetic on the features.
    precision = torch.float64 if actual[0].dtype == torch.float64 else torch.float32
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, theirs, precision)


@contextlib.contextmanager
def deterministic():
    """This mode also fills new tensors with NaN, which exposes an element that a kernel does not write."""
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def run(*command, cwd=None, **environment):
    """Runs a program that must succeed, and returns what it printed."""
    result = subprocess.run(
        [str(word) for word in command], cwd=cwd, env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def run_python(*arguments, **keywords):
    return run(sys.executable, *arguments, **keywords)
