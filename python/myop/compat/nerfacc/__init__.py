"""A drop-in for nerfacc 0.5 (Li et al. 2023), which loads its checkpoints."""

from myop.compat._install import refuse_the_rest
from myop.compat.nerfacc.data_specs import RayIntervals, RaySamples
from myop.compat.nerfacc.estimators.occ_grid import OccGridEstimator
from myop.compat.nerfacc.estimators.prop_net import PropNetEstimator
from myop.compat.nerfacc.grid import ray_aabb_intersect, traverse_grids
from myop.compat.nerfacc.losses import distortion
from myop.compat.nerfacc.pack import pack_info
from myop.compat.nerfacc.pdf import importance_sampling, searchsorted
from myop.compat.nerfacc.scan import exclusive_prod, exclusive_sum, inclusive_prod, inclusive_sum
from myop.compat.nerfacc.volrend import (
    accumulate_along_rays,
    render_transmittance_from_alpha,
    render_transmittance_from_density,
    render_visibility_from_alpha,
    render_visibility_from_density,
    render_weight_from_alpha,
    render_weight_from_density,
    rendering,
)

__version__ = "0.5.3"

__all__ = [
    "OccGridEstimator",
    "PropNetEstimator",
    "RayIntervals",
    "RaySamples",
    "accumulate_along_rays",
    "distortion",
    "exclusive_prod",
    "exclusive_sum",
    "importance_sampling",
    "inclusive_prod",
    "inclusive_sum",
    "pack_info",
    "ray_aabb_intersect",
    "render_transmittance_from_alpha",
    "render_transmittance_from_density",
    "render_visibility_from_alpha",
    "render_visibility_from_density",
    "render_weight_from_alpha",
    "render_weight_from_density",
    "rendering",
    "searchsorted",
    "traverse_grids",
]
__getattr__ = refuse_the_rest("nerfacc")
