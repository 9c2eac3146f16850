"""Builds test/consumer, an outside C++ application, against the installed package."""

import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

import myop
from helpers import ROOT, run


class Model(torch.nn.Module):
    def forward(self, feats, points):
        centre = myop.trilinear_grid(feats.view(2, 2, 2, 1), points, padding="border")
        return myop.myrelu(myop.mymul(myop.trilinear(feats, points), centre))


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    cmake = shutil.which("cmake", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    if cmake is None:
        pytest.skip("needs CMake")
    folder = tmp_path_factory.mktemp("consumer")
    torch.jit.script(Model()).save(folder / "model.pt")
    # A staged build does not lie beside torch, and may come from another machine.
    paths = [
        f"-DCMAKE_PREFIX_PATH={myop.cmake_prefix_path()}",
        f"-DMYOP_TORCH_ROOT={Path(torch.__file__).parent}",
    ]
    # Some distributions link this way by default, and it drops a library that the program does not call.
    run(
        cmake,
        "-S",
        ROOT / "test" / "consumer",
        "-B",
        folder,
        *paths,
        "-DCMAKE_EXE_LINKER_FLAGS=-Wl,--as-needed",
    )
    run(cmake, "--build", folder, "--parallel", 2)
    return folder


def test_call_gradient_and_model(build, device):
    printed = run(build / "call_operator", build / "model.pt", device)
    assert printed == "value 3.5\ngradient 2 1 0.5\nmodel 12.25\n"


def test_a_program_that_only_loads_a_model(build, device):
    assert run(build / "load_only", build / "model.pt", device) == "model 12.25\n"


def test_no_python_is_loaded(build):
    loaded = [line.split()[0] for line in run("ldd", build / "call_operator").splitlines()]
    assert "libmyop.so" in loaded
    assert not [name for name in loaded if "python" in name]
