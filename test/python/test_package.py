"""The Python package as a whole: loading, reporting, and installing it."""

import shutil
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
import torch

import myop
from helpers import HAS_TORCHSCRIPT, ROOT, run, run_python
from myop import _library

WITHOUT_THE_PACKAGE = """
import io, sys, torch
torch.ops.load_library(sys.argv[1])

def model(feats, points):
    corners = torch.ops.myop.myrelu(torch.ops.myop.mymul(feats, feats))
    sampled = torch.ops.myop.trilinear_grid(feats.view(2, 2, 2, 1), points)
    return torch.ops.myop.trilinear(corners, points) + sampled

functions = [model, torch.compile(model, fullgraph=True)]
if hasattr(torch.jit, "load"):
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(model), file)
    functions.append(torch.jit.load(io.BytesIO(file.getvalue())))
for function in functions:
    feats = torch.arange(8.0, device=sys.argv[2]).view(1, 8, 1).requires_grad_()
    points = torch.zeros(1, 3, device=sys.argv[2], requires_grad=True)
    out = function(feats, points)
    out.backward()
    print(out.item(), feats.grad.sum().item(), points.grad.tolist())
assert "myop" not in sys.modules
"""

RUN_TRILINEAR = """
import myop, torch
print(myop.library_path())
print(myop.trilinear(torch.arange(8.0).view(1, 8, 1), torch.zeros(1, 3)).item())
"""


def test_paths_are_strings_that_lead_to_the_files():
    assert type(myop.library_path()) is type(myop.cmake_prefix_path()) is str
    assert Path(myop.library_path()).is_file()
    for file in ("include/myop/myop.h", "lib/cmake/myop/myopConfig.cmake"):
        assert Path(myop.cmake_prefix_path(), file).is_file()


def test_report():
    report = run_python("-m", "myop")
    for fact in (myop.__version__, torch.__version__, "GPU architectures", torch.ops.myop._cpu_isa()):
        assert fact in report


def test_another_torch_is_refused_with_the_cure(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "9.1.0+cpu")
    built = _library.build_info().torch
    with pytest.raises(
        ImportError, match=rf"(?s)torch {built}, .* torch 9\.1\.0\+cpu.* -m pip install --force"
    ):
        _library.check_torch_version()


def test_load_library_alone_is_enough(device, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(WITHOUT_THE_PACKAGE)
    assert run_python(script, myop.library_path(), device) == "21.0 8.0 [[16.0, 8.0, 4.0]]\n" * (
        2 + HAS_TORCHSCRIPT
    )


@pytest.fixture
def environment(tmp_path):
    """The Python of a new environment that sees this one's torch, and holds no myop of its own."""
    run_python("-m", "venv", tmp_path / "venv")
    python = tmp_path / "venv" / "bin" / "python"
    packages = Path(sysconfig.get_path("purelib", vars={"base": tmp_path / "venv"}))
    for entry in Path(torch.__file__).parents[1].iterdir():
        if (
            "myop" not in entry.name
            and not entry.name.startswith("pip")
            and not (packages / entry.name).exists()
        ):
            (packages / entry.name).symlink_to(entry)
    return python


def _assert_runs_trilinear(python, folder):
    path, value = run(python, "-c", RUN_TRILINEAR, cwd=folder, PYTHONPATH="").split()
    assert Path(path).is_relative_to(folder.resolve())
    assert value == "3.5"


@pytest.mark.slow
def test_install_from_a_wheel(environment, tmp_path):
    # Built in the usual folder, where there is nothing left to compile.
    options = ["--no-deps", "--no-build-isolation", "-C", f"build-dir={ROOT / 'build' / 'install'}"]
    run_python("-m", "pip", "wheel", *options, "--wheel-dir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("myop-*.whl")
    files = set(zipfile.ZipFile(wheel).namelist())
    assert {"myop/include/myop/myop.h", "myop/lib/cmake/myop/myopConfig.cmake", "myop/py.typed"} <= files
    assert not [file for file in files if "test" in file]

    run(environment, "-m", "pip", "install", "--no-deps", wheel, PYTHONPATH="")
    _assert_runs_trilinear(environment, tmp_path)
    cmake = shutil.which("cmake", path=Path(sys.executable).parent) or "cmake"
    prefix = run(environment, "-c", "import myop; print(myop.cmake_prefix_path())", PYTHONPATH="").strip()
    run(cmake, "-S", ROOT / "test" / "consumer", "-B", tmp_path / "consumer", f"-DCMAKE_PREFIX_PATH={prefix}")
    run(cmake, "--build", tmp_path / "consumer", "--target", "run_package")


@pytest.mark.slow
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_install_from_git_without_nvcc(environment, tmp_path):
    """With pip's build isolation, as a user would run it. This installs the last commit."""
    no_nvcc = {"CMAKE_ARGS": "-DCMAKE_CUDA_COMPILER=NOTFOUND", "CUDACXX": str(tmp_path / "no-nvcc")}
    run(environment, "-m", "pip", "install", "--no-deps", f"git+file://{ROOT}", PYTHONPATH="", **no_nvcc)
    _assert_runs_trilinear(environment, tmp_path)
    assert "CPU-only build" in run(environment, "-m", "myop", PYTHONPATH="")
