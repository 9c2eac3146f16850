"""Lets ``torch.onnx.export`` turn myop's operators into standard ones.

The exporter captures a model, and then traces it again to decompose it. In that second trace a rule swaps
each operator for its portable form: ATen operators that ONNX has, with no Python branch on a size or a value.
A rule costs an eager call nothing, and also reaches ``torch.ops.myop`` and programs that were saved earlier.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch._subclasses.functional_tensor import FunctionalTensorMode

from myop._onnx import attention, boxes, depth, image, interpolate, points, render

FORMS: dict[str, Callable[..., Any]] = {
    "myrelu": torch.relu,
    "mymul": torch.mul,
    "trilinear": interpolate.trilinear,
    "trilinear_interpolation": interpolate.trilinear,
    "trilinear_grid": interpolate.trilinear_grid,
    "hash_encode": interpolate.hash_encode,
    "volume_render": render.volume_render,
    "depthconv": depth.depthconv,
    "depth_avg_pool": depth.depth_avg_pool,
    "window_partition": attention.window_partition,
    "window_bins": attention.window_bins,
    "window_attention": attention.window_attention,
    "farthest_point_sample": points.farthest_point_sample,
    "knn": points.knn,
    "ball_query": points.ball_query,
    "group_points": points.group_points,
    "interpolate_points": points.interpolate_points,
    "nms": boxes.nms,
    "sobel": image.sobel,
}


def _rule(
    mode: FunctionalTensorMode,
    overload: OpOverload,
    types: Sequence[type],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> object:
    if not torch.onnx.is_in_onnx_export():
        return mode.__torch_dispatch__(overload, types, args, kwargs)
    schema = overload._schema
    form = FORMS.get(schema.name.removeprefix("myop::"))
    if form is None:
        raise NotImplementedError(
            f"{schema.name} cannot be exported to ONNX. Call it outside the exported model, or deploy with "
            f"AOTInductor, which takes every operator. These export to ONNX: {', '.join(sorted(FORMS))}."
        )
    rest = [kwargs.get(argument.name, argument.default_value) for argument in schema.arguments[len(args) :]]
    with mode:
        return form(*args, *rest)


def add_rule(overload: OpOverload) -> None:
    torch.library.register_torch_dispatch(overload, FunctionalTensorMode, _rule)
