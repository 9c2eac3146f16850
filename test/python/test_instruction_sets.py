"""A process has one instruction set, so the kernel tests run again in a new one for each other set."""

import pytest
import torch

from helpers import ROOT, run_python

CAPABILITIES = {"baseline": "default", "AVX2": "avx2", "AVX-512": "avx512"}


def test_the_set_in_use_is_torchs():
    theirs = torch.backends.cpu.get_cpu_capability().lower()
    assert CAPABILITIES[torch.ops.myop._cpu_isa()] == (theirs if "avx" in theirs else "default")


@pytest.mark.parametrize("name", ["baseline", "AVX2"])
def test_kernels_on_a_lower_set(name):
    order = list(CAPABILITIES)
    if order.index(name) >= order.index(torch.ops.myop._cpu_isa()):
        pytest.skip(f"{name} is not below the set in use")
    environment = {"ATEN_CPU_CAPABILITY": CAPABILITIES[name], "CUDA_VISIBLE_DEVICES": ""}
    assert f"CPU instruction set  {name}\n" in run_python("-m", "myop", **environment)
    run_python("-m", "pytest", "-q", "-x", "-m", "kernel and not slow", cwd=ROOT, **environment)
