"""myop.compat.install, and running a script under it. Each case has a process of its own."""

import os
import subprocess
import sys

import pytest

import myop
from helpers import run_python


@pytest.fixture
def run_script(tmp_path):
    def run(code, *launcher, files=(), arguments=()):
        for name, text in dict(files, **{"script.py": code}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return run_python(*launcher, tmp_path / "script.py", *arguments).splitlines()

    return run


EVERY_NAME = """
import sys, myop
myop.compat.install()
assert not [name for name in sys.modules if name.startswith("myop.compat.") and "._" not in name]

import spconv.pytorch as spconv, cumm.tensorview, torch_scatter, sptr, cppcuda_tutorial
from spconv.core import ConvAlgo
from spconv.pytorch.modules import SparseModule
from spconv.utils import Point2VoxelCPU3d
import pointops, torch_cluster, pointnet2_ops
assert pointnet2_ops.pointnet2_modules is myop.compat.pointnet2_modules
from pointnet2_ops import pointnet2_utils
from pointnet2_ops.pointnet2_modules import PointnetSAModule
from pcdet.ops.pointnet2.pointnet2_stack import voxel_query_utils
from third_party.SparseTransformer.sptr import sparse_self_attention
from models.ops.depthconv.modules import DepthConv
import tinycudann
from nerfacc.estimators.occ_grid import OccGridEstimator

assert tinycudann is myop.compat.tinycudann and OccGridEstimator is myop.compat.nerfacc.OccGridEstimator
assert spconv is myop.compat.spconv.pytorch and SparseModule is spconv.SparseModule
assert spconv.__name__ == spconv.__spec__.name == "myop.compat.spconv.pytorch"
assert sparse_self_attention is sptr.sparse_self_attention is myop.compat.sptr.sparse_self_attention
assert pointnet2_utils is myop.compat.pointnet2_utils and DepthConv is myop.compat.depthconv.DepthConv
for code in ["import spconv.pytorch.quantization", "spconv.ops", "import cumm.gemm",
             "import third_party.spconv", "import pcdet.models"]:
    try:
        exec(code)
    except (ImportError, AttributeError) as error:
        print(error)
"""


def test_the_originals_names_give_the_drop_ins(run_script):
    unbuilt = {
        "third_party/SparseTransformer/sptr/__init__.py": "import sptr_cuda",
        "models/ops/__init__.py": "",
    }
    assert run_script(EVERY_NAME, files=unbuilt) == [
        "myop's drop-in for spconv has no module spconv.pytorch.quantization",
        "myop's drop-in for spconv.pytorch has no 'ops'",
        "myop's drop-in for spconv has no module cumm.gemm",
        "No module named 'third_party.spconv'",
        "No module named 'pcdet.models'",
    ]


BESIDE_ORIGINALS = """
import myop
myop.compat.install()
myop.compat.install("spconv")
import spconv, torch_scatter, sptr
print(spconv.__name__, torch_scatter.__name__, sptr.__name__)
try:
    myop.compat.install("torch_scatter")
except RuntimeError as error:
    print(error)
"""


def test_an_installed_original_is_replaced_only_by_name(run_script):
    installed = dict.fromkeys(["spconv/__init__.py", "torch_scatter.py", "sptr.py", "sptr_cuda.py"], "")
    names, error = run_script(BESIDE_ORIGINALS, files=installed)
    assert names == "myop.compat.spconv torch_scatter sptr"
    assert error.startswith("torch_scatter has been imported already")


IN_A_CHECKOUT = """
import sys, myop
myop.compat.install(*sys.argv[1:])
import pcdet.ops.pointnet2.pointnet2_stack.pointnet2_modules as theirs
print(sys.modules["pcdet"].__version__, theirs.__name__, theirs.pointnet2_utils.__name__)
"""


@pytest.mark.parametrize(
    ("built", "names", "served"), [(False, [], True), (True, [], False), (True, ["pcdet.ops"], True)]
)
def test_only_the_utils_of_a_users_pcdet_are_replaced(run_script, built, names, served):
    stack = "pcdet.ops.pointnet2.pointnet2_stack"
    folder = stack.replace(".", "/")
    files = {
        "pcdet/__init__.py": "from .version import __version__",
        f"{folder}/pointnet2_modules.py": "from . import pointnet2_utils\nfrom ... import iou3d_nms",
        f"{folder}/pointnet2_utils.py": "",
    }
    if built:
        files |= {"pcdet/version.py": "__version__ = 'own'", "pcdet/ops/iou3d_nms/iou3d_nms_cuda.py": ""}
    utils = "myop.compat.pcdet.pointnet2_stack" if served else f"{stack}.pointnet2_utils"
    assert run_script(IN_A_CHECKOUT, files=files, arguments=names) == [
        f"{'own' if built else '0.6.0'} {stack}.pointnet2_modules {utils}"
    ]


def test_an_unknown_name_is_refused():
    with pytest.raises(ValueError, match=r"no drop-in for 'mmcv'\. It has these: spconv, "):
        myop.compat.install("mmcv")
    with pytest.raises(AttributeError, match="no drop-in named 'mmcv'"):
        _ = myop.compat.mmcv


IN_WORKERS = """
import sys, numpy, torch, neighbour
import cumm.tensorview as tv
from spconv.utils import Point2VoxelCPU3d

class Sweeps(torch.utils.data.Dataset):
    def __init__(self):
        self.voxelizer = Point2VoxelCPU3d([1, 1, 1], [0, 0, 0, 4, 4, 4], 3, 10, 5)

    def __getitem__(self, count):
        return self.voxelizer.point_to_voxel(tv.from_numpy(numpy.ones((count, 3), "float32")))[2].numpy()

if __name__ == "__main__":
    for method in sys.argv[2:]:
        loader = torch.utils.data.DataLoader(Sweeps(), sampler=[2, 9], num_workers=1,
                                             multiprocessing_context=method)
        print(sys.argv[1], *[int(counts) for counts in loader])
"""


def test_a_script_runs_unedited_with_its_workers(run_script):
    arguments = ["--help", "fork", "spawn", "forkserver"]
    assert (
        run_script(IN_WORKERS, "-m", "myop.compat", files={"neighbour.py": ""}, arguments=arguments)
        == ["--help 2 5"] * 3
    )


@pytest.mark.slow
def test_a_script_runs_under_torchrun(run_script):
    launcher = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
        "-m",
        "myop.compat",
    ]
    assert (
        run_script(IN_WORKERS, *launcher, files={"neighbour.py": ""}, arguments=["rank", "fork"])
        == ["rank 2 5"] * 2
    )


def test_a_missing_script_is_named(tmp_path):
    result = subprocess.run(
        [sys.executable, "-m", "myop.compat", tmp_path / "no.py"], capture_output=True, text=True
    )
    assert result.returncode == 2
    assert f"there is no file {tmp_path}{os.sep}no.py" in result.stderr
