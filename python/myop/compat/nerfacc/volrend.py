"""Volume rendering, on packed samples or on ``[..., samples]``."""

from collections.abc import Callable

import torch
from torch import Tensor

import myop
from myop.compat.nerfacc._offsets import offsets_of

Field = Callable[[Tensor, Tensor, Tensor | None], tuple[Tensor, Tensor]]


def _alphas(t_starts: Tensor, t_ends: Tensor, sigmas: Tensor) -> Tensor:
    return -torch.expm1(sigmas * (t_starts - t_ends))


def _weigh(alphas: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    weights, transmittance = myop.alpha_weights(alphas.flatten(), offsets)
    return weights.view_as(alphas), transmittance.view_as(alphas)


def _accumulate(weights: Tensor, values: Tensor | None, offsets: Tensor) -> Tensor:
    if values is None:
        values = weights.new_ones(*weights.shape, 1)
    if values.shape[:-1] != weights.shape:
        raise ValueError(f"values must be {[*weights.shape, 'C']} like weights, got {list(values.shape)}")
    sums = myop.accumulate_rays(weights.flatten(), values.flatten(0, -2), offsets)
    return sums if weights.dim() == 1 else sums.view(*weights.shape[:-1], values.shape[-1])


def render_weight_from_alpha(
    alphas: Tensor,
    packed_info: Tensor | None = None,
    ray_indices: Tensor | None = None,
    n_rays: int | None = None,
    prefix_trans: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The weights and the transmittance."""
    weights, transmittance = _weigh(alphas, offsets_of(alphas, packed_info, ray_indices, n_rays))
    if prefix_trans is None:
        return weights, transmittance
    return weights * prefix_trans, transmittance * prefix_trans


def render_weight_from_density(
    t_starts: Tensor,
    t_ends: Tensor,
    sigmas: Tensor,
    packed_info: Tensor | None = None,
    ray_indices: Tensor | None = None,
    n_rays: int | None = None,
    prefix_trans: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The weights, the transmittance and the alphas."""
    alphas = _alphas(t_starts, t_ends, sigmas)
    return *render_weight_from_alpha(alphas, packed_info, ray_indices, n_rays, prefix_trans), alphas


def render_transmittance_from_alpha(
    alphas: Tensor,
    packed_info: Tensor | None = None,
    ray_indices: Tensor | None = None,
    n_rays: int | None = None,
    prefix_trans: Tensor | None = None,
) -> Tensor:
    return render_weight_from_alpha(alphas, packed_info, ray_indices, n_rays, prefix_trans)[1]


def render_transmittance_from_density(
    t_starts: Tensor,
    t_ends: Tensor,
    sigmas: Tensor,
    packed_info: Tensor | None = None,
    ray_indices: Tensor | None = None,
    n_rays: int | None = None,
    prefix_trans: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The transmittance and the alphas."""
    return render_weight_from_density(
        t_starts, t_ends, sigmas, packed_info, ray_indices, n_rays, prefix_trans
    )[1:]


@torch.no_grad()
def render_visibility_from_alpha(
    alphas: Tensor,
    packed_info: Tensor | None = None,
    ray_indices: Tensor | None = None,
    n_rays: int | None = None,
    early_stop_eps: float = 1e-4,
    alpha_thre: float = 0.0,
    prefix_trans: Tensor | None = None,
) -> Tensor:
    lit = (
        render_transmittance_from_alpha(alphas, packed_info, ray_indices, n_rays, prefix_trans)
        >= early_stop_eps
    )
    return lit & (alphas >= alpha_thre) if alpha_thre > 0 else lit


@torch.no_grad()
def render_visibility_from_density(
    t_starts: Tensor,
    t_ends: Tensor,
    sigmas: Tensor,
    packed_info: Tensor | None = None,
    ray_indices: Tensor | None = None,
    n_rays: int | None = None,
    early_stop_eps: float = 1e-4,
    alpha_thre: float = 0.0,
    prefix_trans: Tensor | None = None,
) -> Tensor:
    alphas = _alphas(t_starts, t_ends, sigmas)
    return render_visibility_from_alpha(
        alphas, packed_info, ray_indices, n_rays, early_stop_eps, alpha_thre, prefix_trans
    )


def accumulate_along_rays(
    weights: Tensor,
    values: Tensor | None = None,
    ray_indices: Tensor | None = None,
    n_rays: int | None = None,
) -> Tensor:
    """Each ray's sum of weights times values, or of the weights alone. The samples may be in any order."""
    if ray_indices is not None and n_rays is None:
        raise ValueError("ray_indices needs n_rays")
    if ray_indices is not None and (ray_indices[:-1] > ray_indices[1:]).any():
        ray_indices, order = ray_indices.sort(stable=True)
        weights, values = weights[order], None if values is None else values[order]
    sums = _accumulate(weights, values, offsets_of(weights, None, ray_indices, n_rays))
    return sums[0] if ray_indices is None and weights.dim() == 1 else sums


def accumulate_along_rays_(
    weights: Tensor,
    values: Tensor | None = None,
    ray_indices: Tensor | None = None,
    outputs: Tensor | None = None,
) -> None:
    """Adds the same to ``outputs``."""
    if outputs is None:
        raise ValueError("accumulate_along_rays_ needs outputs")
    outputs += accumulate_along_rays(weights, values, ray_indices, len(outputs))


def rendering(
    t_starts: Tensor,
    t_ends: Tensor,
    ray_indices: Tensor | None = None,
    n_rays: int | None = None,
    rgb_sigma_fn: Field | None = None,
    rgb_alpha_fn: Field | None = None,
    render_bkgd: Tensor | None = None,
    expected_depths: bool = True,
) -> tuple[Tensor, Tensor, Tensor, dict[str, Tensor]]:
    """Each ray's colour, opacity and depth, and what was found of each sample."""
    field = rgb_alpha_fn if rgb_sigma_fn is None else rgb_sigma_fn
    if field is None:
        raise ValueError("rendering needs rgb_sigma_fn or rgb_alpha_fn")
    if ray_indices is not None and n_rays is None:
        raise ValueError("ray_indices needs n_rays")
    rgbs, alphas = field(t_starts, t_ends, ray_indices)
    if alphas.shape != t_starts.shape:
        raise ValueError(
            f"the field must give {list(t_starts.shape)} sigmas or alphas, got {list(alphas.shape)}"
        )
    extras = {"rgbs": rgbs}
    if rgb_sigma_fn is not None:
        extras["sigmas"], alphas = alphas, _alphas(t_starts, t_ends, alphas)
    offsets = offsets_of(t_starts, None, ray_indices, n_rays)
    weights, transmittance = _weigh(alphas, offsets)
    extras |= {"weights": weights, "trans": transmittance, "alphas": alphas}

    midpoints = (t_starts + t_ends)[..., None] / 2
    colors, opacities, depths = (_accumulate(weights, values, offsets) for values in (rgbs, None, midpoints))
    if expected_depths:
        depths = depths / opacities.clamp(min=torch.finfo(rgbs.dtype).eps)
    if render_bkgd is not None:
        colors = colors + (1 - opacities) * render_bkgd
    return colors, opacities, depths, extras
