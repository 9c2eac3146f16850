"""Which GPUs a build is for. The CMake code runs as a script, so this needs no nvcc."""

import os
import shutil
import subprocess

import pytest

from helpers import ROOT

pytestmark = pytest.mark.skipif(shutil.which("cmake") is None, reason="needs CMake")

CUDA_12_4 = "50;60;70;75;80;86;87;89;90"
CUDA_13 = "75;80;86;87;88;89;90;100;110;103;120;121"
DEFAULT = "75-real;80-real;90-real;100;120-real"


@pytest.fixture
def cmake(tmp_path):
    """From commands to what they print, and their warnings and errors on one line."""

    def run(commands, gpus="", **environment):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{gpus}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        script = tmp_path / "script.cmake"
        script.write_text(
            f'cmake_minimum_required(VERSION 3.24)\ninclude("{ROOT}/cmake/Cuda.cmake")\n{commands}'
        )
        environment = os.environ | environment | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
        result = subprocess.run(["cmake", "-P", script], env=environment, capture_output=True, text=True)
        return result.stdout.removeprefix("-- ").strip(), " ".join(result.stderr.split())

    return run


def choose(cmake, torch_list="", gpus="", known=CUDA_13, requested=""):
    commands = f'myop_choose_architectures("{requested}" "{known}" chosen)\nmessage(STATUS "${{chosen}}")'
    return cmake(commands, gpus, TORCH_CUDA_ARCH_LIST=torch_list)


@pytest.mark.parametrize(
    ("arguments", "expected", "warning"),
    [
        ({}, DEFAULT, ""),
        ({"known": CUDA_12_4}, "75-real;80-real;90", ""),
        ({"torch_list": "8.0 9.0+PTX"}, "80-real;90", ""),
        ({"torch_list": "Ampere;9.0a"}, "80-real;86;90a-real", ""),
        ({"torch_list": "Ampere+Tegra Blackwell+Tegra"}, "87-real;110-real", ""),
        ({"torch_list": "native", "gpus": "8.9\n8.9\n9.0\n"}, "89;90", ""),
        ({"torch_list": "native", "gpus": "No devices were found"}, DEFAULT, ""),
        ({"torch_list": "7.0;7.5;8.0"}, "75-real;80-real", "sm_70 is left out"),
        ({"torch_list": "7.0;7.5", "known": CUDA_12_4}, "75-real", "sm_70 is left out"),
        ({"torch_list": "Volta"}, DEFAULT, "sm_70 is left out"),
        ({"gpus": "6.1\n8.6\n"}, "86", "sm_61 is left out"),
        ({"gpus": "12.0\n", "known": CUDA_12_4}, "90-virtual", "sm_120, which will run the PTX of sm_90"),
        ({"torch_list": "8.0 13.0"}, "80-real;121-virtual", "sm_130, which will run the PTX of sm_121"),
        ({"requested": "70;80-virtual", "torch_list": "9.0"}, "80-virtual", "sm_70 is left out"),
        ({"requested": "all-major"}, "all-major", ""),
        ({"torch_list": "sm_80"}, "", "It has 'sm_80'"),
    ],
)
def test_architectures(cmake, arguments, expected, warning):
    chosen, said = choose(cmake, **arguments)
    assert chosen == expected
    assert warning in said if warning else said == ""


@pytest.mark.parametrize("gpu", [int(number) for number in CUDA_13.split(";")])
def test_the_default_runs_on_every_gpu(cmake, gpu):
    def runs(entry):
        number, _, kind = entry.partition("-")
        return int(number) <= gpu and (kind != "real" or int(number) // 10 == gpu // 10)

    assert any(map(runs, choose(cmake)[0].split(";")))


@pytest.mark.parametrize(("torch_cuda", "warns"), [("'12.8'", True), ("'13.0'", False), ("None", False)])
def test_an_nvcc_newer_than_torchs(cmake, tmp_path, torch_cuda, warns):
    (tmp_path / "version.py").write_text(f"__version__ = '2.11.0'\ncuda: Optional[str] = {torch_cuda}\n")
    _, said = cmake(f'myop_warn_of_newer_nvcc(13.1.80 "{tmp_path}")')
    assert ("torch was built with CUDA 12.8. myop will need a driver for CUDA 13" in said) == warns
