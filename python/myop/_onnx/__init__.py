"""Lets ``torch.onnx.export`` turn myop's operators into standard ones.

The exporter captures a model, and then traces it again to decompose it. In that second trace a rule swaps
each operator for its portable form: ATen operators that ONNX has, with no Python branch on a size or a value.
A rule costs an eager call nothing, and also reaches ``torch.ops.myop`` and programs that were saved earlier.
"""

from collections.abc import Callable
from typing import Any

import torch

from myop import reference
from myop._onnx import attention, boxes, deform, depth, image, interpolate, points, render

FORMS: dict[str, Callable[..., Any]] = {
    "myrelu": torch.relu,
    "mymul": torch.mul,
    "trilinear": interpolate.trilinear,
    "trilinear_interpolation": interpolate.trilinear,
    "trilinear_grid": interpolate.sample_grid,
    "bilinear_grid": interpolate.sample_grid,
    "hash_encode": interpolate.hash_encode,
    "volume_render": render.volume_render,
    "alpha_weights": render.alpha_weights,
    "accumulate_rays": render.accumulate_rays,
    "resample_rays": render.resample_rays,
    "spherical_harmonics": render.spherical_harmonics,
    "fused_mlp": reference.fused_mlp,
    "depthconv": depth.depthconv,
    "depth_avg_pool": depth.depth_avg_pool,
    "deform_conv2d": deform.deform_conv2d,
    "deform_attention": deform.deform_attention,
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


def form_of(name: str) -> Callable[..., object]:
    def refuse(*_: object) -> None:
        raise NotImplementedError(
            f"myop::{name} cannot be exported to ONNX. Call it outside the exported model, or deploy with "
            f"AOTInductor, which takes every operator. These export to ONNX: {', '.join(sorted(FORMS))}."
        )

    return FORMS.get(name, refuse)
