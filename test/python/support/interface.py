"""The public interface as text, and whether one version of it keeps the promises of another."""

import importlib
import inspect

import torch

DROP_INS = [
    "cppcuda_tutorial",
    "depthconv",
    "nerfacc",
    "pcdet",
    "pcdet.iou3d_nms_utils",
    "pcdet.pointnet2_batch",
    "pcdet.pointnet2_stack",
    "pcdet.roiaware_pool3d_utils",
    "pcdet.roipoint_pool3d_utils",
    "pcdet.voxel_query_utils",
    "pointnet2_modules",
    "pointnet2_ops",
    "pointnet2_utils",
    "pointops",
    "spconv.pytorch",
    "spconv.pytorch.utils",
    "spconv.utils",
    "sptr",
    "tinycudann",
    "torch_cluster",
    "torch_scatter",
]
MODULES = ["myop", "myop.nn", "myop.reference", "myop.compat", *(f"myop.compat.{name}" for name in DROP_INS)]


def _of_schema(schema):
    """The results, and then each argument with its type and any default."""
    arguments = [
        f"{'keyword ' * a.kwarg_only}{a.real_type}{f'[{a.N}]' if a.N else ''} {a.name}"
        + (f"={a.default_value!r}" if a.has_default_value() else "")
        for a in schema.arguments
    ]
    return [", ".join(f"{result.real_type} {result.name}".strip() for result in schema.returns), *arguments]


def _of_function(function):
    """Annotations may change. A mark tells how each argument can be passed."""
    marks = {
        "KEYWORD_ONLY": "keyword ",
        "POSITIONAL_ONLY": "positional ",
        "VAR_POSITIONAL": "*",
        "VAR_KEYWORD": "**",
    }
    return ["python"] + [
        marks.get(p.kind.name, "") + p.name + ("" if p.default is p.empty else f"={p.default!r}")
        for p in inspect.signature(function).parameters.values()
    ]


def _functions(name, value):
    if inspect.isfunction(value):
        yield name, value
    elif inspect.isclass(value):
        for member, function in inspect.getmembers(value, inspect.isfunction):
            if function.__module__.startswith("myop") and (
                member == "__init__" or not member.startswith("_")
            ):
                yield f"{name}.{member}", function


def current():
    """From each public name to its signature, whose parts are joined by semicolons."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            qualified, value = f"{module.__name__}.{name}", getattr(module, name)
            found[qualified] = ["python", *getattr(value, "_fields", ())]
            found |= {path: _of_function(function) for path, function in _functions(qualified, value)}
    for schema in torch._C._jit_get_all_schemas():
        if schema.name.startswith("myop::") and not schema.name.startswith("myop::_"):
            found[f"{schema.name}.{schema.overload_name or 'default'}"] = _of_schema(schema)
    return {name: "; ".join(parts) for name, parts in sorted(found.items())}


def keeps(released, now):
    """Only optional arguments may be new: at the end, or before those that are passed by keyword alone."""
    (old, old_keywords), (new, new_keywords) = _split(released), _split(now)
    added = new[len(old) :] + [part for part in new_keywords if part not in old_keywords]
    return new[: len(old)] == old and set(old_keywords) <= set(new_keywords) and all("=" in p for p in added)


def _split(signature):
    parts = signature.split("; ")
    keywords = [part for part in parts if part.startswith(("keyword ", "**"))]
    return [part for part in parts if part not in keywords], keywords
