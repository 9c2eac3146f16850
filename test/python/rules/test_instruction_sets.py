"""A process has one instruction set, so the kernel tests run again in a new one for each other set."""

import pytest
import torch

from helpers import ROOT, run_python

CAPABILITIES = {"baseline": "default", "AVX2": "avx2", "AVX-512": "avx512"}


def test_the_set_in_use_is_torchs():
    theirs = torch.backends.cpu.get_cpu_capability().lower()
    assert CAPABILITIES[torch.ops.myop._cpu_isa()] == (theirs if "avx" in theirs else "default")


# In halves, which two workers can share.
@pytest.mark.parametrize(
    "tests", ["test/python/rules", "--ignore=test/python/rules"], ids=["rules", "families"]
)
@pytest.mark.parametrize("steps_down", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_kernels_on_a_lower_set(steps_down, tests):
    order = list(CAPABILITIES)
    position = order.index(torch.ops.myop._cpu_isa()) - steps_down
    if position < 0:
        pytest.skip("there is no such set below the one in use")
    environment = {"ATEN_CPU_CAPABILITY": CAPABILITIES[order[position]], "CUDA_VISIBLE_DEVICES": ""}
    assert f"CPU instruction set  {order[position]}\n" in run_python("-m", "myop", **environment)
    run_python("-m", "pytest", "-q", "-x", "-m", "kernel and not slow", tests, cwd=ROOT, **environment)
