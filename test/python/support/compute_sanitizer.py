"""Hooks that keep compute-sanitizer from crashes and false reports, or make it safe to ignore those.

initcheck sees no TMA store through a tensor map, which cuBLAS and cuDNN use from sm_90 on. Before 2026.1
it also misreads the plain bulk stores of trilinear's gradient. racecheck 2026.1 crashes in cuDNN's attention.
"""

import os
import re

import pytest
import torch

# `make test-cuda-sanitize` sets it to the tool's name and its version banner.
TOOL, _, _BANNER = os.environ.get("MYOP_COMPUTE_SANITIZER", "").partition(" ")

aten = torch.ops.aten
_BACKEND_SELECT = torch._C.DispatchKey.BackendSelect


def _before(library, op, hook):
    """Also where myop's C++ calls the operator, since every call passes through BackendSelect."""

    def kernel(keys, *args, **kwargs):
        hook(*args, **kwargs)
        return op.redispatch(keys.remove(_BACKEND_SELECT), *args, **kwargs)

    library.impl(op, kernel, _BACKEND_SELECT.name, with_keyset=True)


def _read_the_input(input, *args, **kwargs):
    """torch's reductions and topk read scratch that they never wrote, so their own reports are ignored."""
    input.ne(0)


def _zero_the_result(*args, out):
    out.zero_()


def _mm_into_zeros(left, right):
    return torch.mm(left, right, out=left.new_zeros(len(left), right.shape[1]))


def _skip_cudnn(*args, **kwargs):
    pytest.skip(f"{TOOL} cannot follow cuDNN's attention")


def _skip_trilinear(grad, points, direction, size, mode):
    if mode == [0, 0, 0]:
        pytest.skip("initcheck needs compute-sanitizer 2026.1 for trilinear's gradient")


def _register_for_initcheck(for_aten, for_myop):
    for op in (
        aten.sum.dim_IntList,
        aten.sum.IntList_out,
        aten.mean.dim,
        aten.aminmax.default,
        aten.topk.default,
    ):
        _before(for_aten, op, _read_the_input)

    if torch.cuda.get_device_capability() >= (9, 0):
        # Split-K reads back TMA stores here. Those reports are ignored, but millions would take minutes.
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":16:1"
        for op in (aten.bmm.out, aten.bmm.dtype_out):
            _before(for_aten, op, _zero_the_result)
        for_aten.impl("mm", _mm_into_zeros, _BACKEND_SELECT.name)
        if int(re.search(r"Version (\d+)", _BANNER)[1]) < 2026:
            _before(for_myop, torch.ops.myop._interpolate_splat.default, _skip_trilinear)


def register_hooks():
    """They last as long as the result is held."""
    for_aten, for_myop = (torch.library.Library(name, "IMPL") for name in ("aten", "myop"))
    if TOOL == "initcheck":
        _register_for_initcheck(for_aten, for_myop)
    if TOOL in ("initcheck", "racecheck") and torch.cuda.get_device_capability() >= (9, 0):
        torch.backends.cuda.enable_cudnn_sdp(False)
        _before(for_aten, aten._scaled_dot_product_cudnn_attention.default, _skip_cudnn)
    return for_aten, for_myop
