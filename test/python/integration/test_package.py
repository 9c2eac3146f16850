"""The Python package as a whole: loading, reporting, and installing it."""

from pathlib import Path

import pytest
import torch

import myop
from helpers import HAS_TORCHSCRIPT, run_python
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

WITHOUT_PRIVATE_NAMES = """
import sys, warnings, torch
sys.modules["torch.jit._builtins"] = sys.modules["torch._subclasses.functional_tensor"] = None
del torch._check
with warnings.catch_warnings(record=True) as caught:
    import myop
feats = torch.arange(8.0).view(1, 8, 1).requires_grad_()
out = myop.trilinear(feats, torch.zeros(1, 3))
out.backward()
print(out.item(), feats.grad.sum().item())
print(*sorted({str(w.message).removeprefix("myop: ").split(" does not")[0] for w in caught}), sep="\\n")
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


def test_eager_use_survives_without_torchs_private_names():
    assert run_python("-c", WITHOUT_PRIVATE_NAMES).splitlines() == ["3.5 1.0", "ONNX export"] + [
        "scripting its Python functions"
    ] * hasattr(torch.jit, "script")
