import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import compute_sanitizer
from helpers import HAS_CUDA, NEEDS_CUDA

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

if torch.__version__ < "2.11":
    # By 2.11, fullgraph=True implies this.
    import torch._dynamo

    torch._dynamo.config.capture_dynamic_output_shape_ops = True

if compute_sanitizer.TOOL:
    _sanitizer_hooks = compute_sanitizer.register_hooks()


def pytest_itemcollected(item):
    """So that `-k cuda` finds every test that needs a GPU, whatever its name."""
    if NEEDS_CUDA.mark in item.iter_markers():
        item.extra_keyword_matches.add("cuda")


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=NEEDS_CUDA)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="session")
def data_folder():
    if "MYOP_DATA" not in os.environ:
        pytest.skip("MYOP_DATA is not set")
    return Path(os.environ["MYOP_DATA"])


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    yield
    if HAS_CUDA:
        # A kernel's fault is then reported by the test that launched it.
        torch.cuda.synchronize()
