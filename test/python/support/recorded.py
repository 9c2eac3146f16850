"""Replays the calls that were recorded from an original extension."""

import json

import numpy as np
import torch

from helpers import as_tuple


def assert_every_call_matches(file, device, module_named):
    """Returns how many there were. `module_named` gives the drop-in for an original's module."""
    with np.load(file) as arrays:
        stored = dict(arrays)
    cases = [key.removesuffix(".call") for key in stored if key.endswith(".call")]
    for case in cases:
        call = json.loads(str(stored.pop(f"{case}.call")))
        place = "cpu" if call["name"].endswith("_cpu") else device
        tensors = {
            key.partition(".")[2]: torch.from_numpy(array).to(place)
            for key, array in stored.items()
            if key.startswith(f"{case}.")
        }
        leaves = {
            name: t.requires_grad_()
            for name, t in tensors.items()
            if f"grad_{name}" in tensors and name != "out0"
        }
        function = getattr(module_named(call["module"]), call["name"])
        function = function(*call["init"]) if "init" in call else function
        results = as_tuple(function(*(tensors[a[1:]] if str(a).startswith("@") else a for a in call["args"])))

        found = {f"out{i}": result for i, result in enumerate(results) if result is not None}
        assert all(result.is_contiguous() for result in found.values()), case
        if leaves:
            grads = torch.autograd.grad(results[0], list(leaves.values()), tensors["grad_out0"])
            found |= {f"grad_{name}": grad for name, grad in zip(leaves, grads, strict=True)}
        expected = {
            name: t
            for name, t in tensors.items()
            if name.startswith(("out", "grad_")) and name != "grad_out0"
        }
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, msg=f"{case}: {{}}".format)
    return len(cases)
