"""Common rules: registration, and the errors for bad arguments."""

import inspect
import os
import re
import sys
from pathlib import Path

import pytest
import torch

import myop
from helpers import BUILT_WITH_CUDA, HAS_CUDA, NEEDS_CUDA, as_tuple, run_python
from myop import reference
from operators import TABLE, for_rows
from row import with_lists


def test_every_public_operator_has_a_row():
    names = [
        name.removeprefix("myop::") for name in torch._C._dispatch_get_all_op_names() if "myop::" in name
    ]
    assert {name.split(".")[0] for name in names if not name.startswith("_")} == {row.name for row in TABLE}


def test_every_operator_is_tried_beyond_2_31_elements():
    source = "".join(path.read_text() for path in Path(__file__).parent.glob("test_large*.py"))
    assert {row.name for row in TABLE} <= set(re.findall(r"myop\.(\w+)", source))


@for_rows()
@pytest.mark.parametrize("key", ["CPU", "CUDA", "Meta", "Autograd"])
def test_key_is_registered(row, key):
    assert torch._C._dispatch_has_kernel_for_dispatch_key(f"myop::{row.name}", key)


@for_rows()
@pytest.mark.parametrize("module", [myop, reference], ids=["wrapper", "reference"])
def test_python_signature_is_the_schema(row, module):
    parameters = inspect.signature(getattr(module, row.name)).parameters.values()
    for parameter, argument in zip(parameters, row.overload._schema.arguments, strict=True):
        assert parameter.name == argument.name
        if argument.has_default_value():
            assert argument.default_value == ([parameter.default] * 2 if argument.N else parameter.default)
        else:
            assert parameter.default is inspect.Parameter.empty
    assert row.name in module.__all__


@for_rows(lambda row: not row.sync)
def test_meta_result_is_like_the_real_one(row):
    for meta, real in zip(
        *(as_tuple(row.call(*row.inputs(device))) for device in ("meta", "cpu")), strict=True
    ):
        assert (meta.shape, meta.stride(), meta.dtype) == (real.shape, real.stride(), real.dtype)


def _assert_wrong_arguments_raise(row, device):
    arguments = row.arguments(device)
    wrong = row.wrong(**arguments)
    wrong += [({name: tensor.to(torch.complex64)}, "got complex64") for name, tensor in arguments.items()]
    for replacements, message in wrong:
        with pytest.raises(RuntimeError, match=f"^myop::{row.name}: .*{re.escape(message)}"):
            getattr(myop, row.name)(**with_lists(arguments | row.options | replacements))


@for_rows()
def test_wrong_arguments_raise(row, device):
    _assert_wrong_arguments_raise(row, device)


@for_rows(lambda row: not row.sync)
def test_wrong_arguments_raise_on_meta(row):
    _assert_wrong_arguments_raise(row, "meta")


def _wrong_values(row, device):
    torch.manual_seed(0)
    arguments = row.arguments(device)
    return [(arguments | row.options | wrong, message) for wrong, message in row.wrong_values(**arguments)]


@for_rows(lambda row: _wrong_values(row, "cpu"))
def test_wrong_values_raise_on_the_cpu(row):
    for arguments, message in _wrong_values(row, "cpu"):
        with pytest.raises((IndexError, RuntimeError), match=f"^myop::{row.name}: .*{re.escape(message)}"):
            getattr(myop, row.name)(**arguments)


# An assertion is the end of a process's use of the GPU, so each case has a child of its own.
TRIP_ASSERTIONS = """
import os, sys, torch, myop
from operators import TABLE
from rules.test_arguments import _wrong_values

for row in TABLE:
    for case in range(len(_wrong_values(row, "cpu"))):
        if os.fork() == 0:
            log = os.open(f"{sys.argv[1]}/{row}-{case}", os.O_CREAT | os.O_WRONLY)
            os.dup2(log, 1), os.dup2(log, 2)
            getattr(myop, row.name)(**_wrong_values(row, "cuda")[case][0])
            torch.cuda.synchronize()
            print("went on", flush=True)
            os._exit(0)
    for _ in _wrong_values(row, "cpu"):
        os.wait()
"""


@NEEDS_CUDA
@pytest.mark.slow
def test_wrong_values_trip_an_assertion_on_cuda(tmp_path):
    path = os.pathsep.join(sys.path)
    run_python(
        "-c",
        TRIP_ASSERTIONS,
        tmp_path,
        PYTHONPATH=path,
        PYTORCH_NVML_BASED_CUDA_CHECK="1",
        OMP_NUM_THREADS="1",
    )
    for row in TABLE:
        for case, (_, message) in enumerate(_wrong_values(row, "cpu")):
            printed = (tmp_path / f"{row}-{case}").read_text()
            assert re.search(f"myop::{row.name}: .*{re.escape(message)}", printed), printed
            assert row.sync or "Assertion `myop::" in printed, printed
            assert "went on" not in printed


ONE_WRONG_INDEX = """
import sys, torch, myop

index = torch.zeros(5001, dtype=getattr(torch, sys.argv[1]), device="cuda")
index[int(sys.argv[2])] = 1
rows = torch.ones(1, 1, 4, device="cuda")
try:
    myop.attention_step1(rows, rows, torch.zeros_like(index), index).cpu()
except RuntimeError as error:
    print(error)
"""


@NEEDS_CUDA
@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "place"), [("int32", 2047), ("int64", 2304), ("int32", 5000)])
def test_one_wrong_index_among_many_is_found_on_cuda(dtype, place):
    assert "device-side assert" in run_python("-c", ONE_WRONG_INDEX, dtype, str(place))


@for_rows(lambda row: len(row.names) > 1 and (HAS_CUDA or not row.sync))
def test_mixed_devices_raise_and_name_the_argument(row):
    for name in row.names:
        arguments = row.arguments("cpu")
        arguments[name] = arguments[name].to("cuda" if HAS_CUDA else "meta")
        with pytest.raises(RuntimeError, match=f"myop::{row.name}: (?=.*{re.escape(name)}).* must be on "):
            row.call(*arguments.values())


@pytest.mark.skipif(
    BUILT_WITH_CUDA or not torch.cuda.is_available(), reason="needs a GPU and a CPU-only build"
)
@for_rows()
def test_a_cpu_only_build_refuses_a_gpu_tensor(row):
    with pytest.raises(RuntimeError, match="built without CUDA"):
        row.call(*row.inputs("cuda"))
