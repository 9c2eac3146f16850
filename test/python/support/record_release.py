"""Records this version's interface and some stored models in test/releases, for every later one to honour.

python test/python/support/record_release.py
"""

import io
import json
import sys
import zipfile

import torch

import interface
import models
import myop
from helpers import HAS_TORCHSCRIPT, ROOT

RELEASES = ROOT / "test" / "releases"


def _without_paths(program):
    """The stack traces name files of the machine that exported it."""
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    return program


def _save_script_without_paths(model, path):
    """So do the source maps, which only error messages use."""
    script = io.BytesIO()
    torch.jit.save(torch.jit.script(model), script)
    with zipfile.ZipFile(script) as whole, zipfile.ZipFile(path, "w") as kept:
        for entry in whole.infolist():
            if not entry.filename.endswith(".debug_pkl"):
                kept.writestr(entry, whole.read(entry))


def record(folder):
    folder.mkdir(parents=True)
    (folder / "interface.json").write_text(json.dumps(interface.current(), indent=1) + "\n")
    for kind in models.MODELS:
        torch.manual_seed(0)
        model, inputs = kind().eval(), kind.inputs(min(models.OTHER_SIZES))
        with torch.no_grad():
            case = {"state_dict": model.state_dict(), "inputs": inputs, "outputs": model(*inputs)}
        torch.save(case, folder / f"{kind.__name__}.pth")
        torch.export.save(_without_paths(models.export(model, "cpu")), folder / f"{kind.__name__}.pt2")
        _save_script_without_paths(model, folder / f"{kind.__name__}.pt")


if __name__ == "__main__":
    if not HAS_TORCHSCRIPT:
        sys.exit("This needs a torch that has TorchScript: use the oldest that myop supports.")
    if (RELEASES / myop.__version__).exists():
        sys.exit(f"Version {myop.__version__} is recorded already, and a release never changes.")
    record(RELEASES / myop.__version__)
