"""Sampling by proposal networks (Barron et al. 2022)."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from myop.compat.nerfacc.data_specs import RayIntervals
from myop.compat.nerfacc.estimators.base import AbstractEstimator
from myop.compat.nerfacc.pdf import importance_sampling, searchsorted
from myop.compat.nerfacc.volrend import render_transmittance_from_density


def _intervals_in_t(edges: Tensor, near: float, far: float, sampling_type: str) -> tuple[Tensor, Tensor]:
    """From edges in [0, 1], which are linear in t or in its inverse."""
    if sampling_type == "uniform":
        t = (1 - edges) * near + edges * far
    elif sampling_type == "lindisp":
        t = 1 / ((1 - edges) * (1 / near) + edges * (1 / far))
    else:
        raise ValueError(f'sampling_type must be "uniform" or "lindisp", got {sampling_type!r}')
    return t[:, :-1], t[:, 1:]


def _cdf(transmittance: Tensor) -> Tensor:
    """The last interval takes all the light that reaches it."""
    return functional.pad(1 - transmittance, (0, 1), value=1)


class PropNetEstimator(AbstractEstimator):
    def __init__(
        self,
        optimizer: torch.optim.Optimizer | None = None,
        scheduler: torch.optim.lr_scheduler.LRScheduler | None = None,
    ) -> None:
        super().__init__()
        self.optimizer, self.scheduler = optimizer, scheduler
        # What the loss needs: each proposal's edges and CDF, and then the final edges alone.
        self.prop_cache: list[tuple[RayIntervals, Tensor | None]] = []

    def sampling(
        self,
        prop_sigma_fns: Sequence[Callable[[Tensor, Tensor], Tensor]],
        prop_samples: Sequence[int],
        num_samples: int,
        n_rays: int,
        near_plane: float,
        far_plane: float,
        sampling_type: str = "lindisp",
        stratified: bool = False,
        requires_grad: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """The starts and the ends of the intervals, each ``[n_rays, num_samples]``."""
        cdf = torch.arange(2, dtype=torch.float32, device=self.device).expand(n_rays, 2)
        edges = RayIntervals(cdf)
        found: list[tuple[RayIntervals, Tensor | None]] = []
        for sigma_fn, count in zip(prop_sigma_fns, prop_samples, strict=True):
            edges, _ = importance_sampling(edges, cdf, count, stratified)
            t_starts, t_ends = _intervals_in_t(edges.vals, near_plane, far_plane, sampling_type)
            with torch.set_grad_enabled(requires_grad):
                sigmas = sigma_fn(t_starts, t_ends)
                if sigmas.shape != t_starts.shape:
                    raise ValueError(
                        f"a proposal must give {list(t_starts.shape)} sigmas, got {list(sigmas.shape)}"
                    )
                cdf = _cdf(render_transmittance_from_density(t_starts, t_ends, sigmas)[0])
            found.append((edges, cdf))
        edges, _ = importance_sampling(edges, cdf, num_samples, stratified)
        if requires_grad:
            self.prop_cache += [*found, (edges, None)]
        return _intervals_in_t(edges.vals, near_plane, far_plane, sampling_type)

    @torch.enable_grad()
    def compute_loss(self, trans: Tensor, loss_scaler: float = 1.0) -> Tensor:
        """By how much the final weights exceed what each proposal allows them."""
        loss = torch.zeros((), device=self.device)
        if not self.prop_cache:
            return loss
        (*proposals, (edges, _)), self.prop_cache = self.prop_cache, []
        weights = _cdf(trans.detach()).diff()
        for proposed, cdf in proposals:
            if cdf is None:
                raise RuntimeError("call compute_loss after each sampling that has requires_grad=True")
            left, right = searchsorted(proposed, edges)
            allowed = cdf.gather(1, right[:, 1:]) - cdf.gather(1, left[:, :-1])
            loss = loss + ((weights - allowed).relu().square() / (weights + 1e-7)).mean()
        return loss_scaler * loss

    def update_every_n_steps(
        self, trans: Tensor, requires_grad: bool = False, loss_scaler: float = 1.0
    ) -> float:
        """Takes a step of the scheduler, and if ``requires_grad`` of the optimizer. Returns the loss."""
        value = 0.0
        if requires_grad:
            if self.optimizer is None or not self.prop_cache:
                raise RuntimeError("an update needs an optimizer, and a sampling that had requires_grad=True")
            loss = self.compute_loss(trans, loss_scaler)
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            value = loss.item()
        if self.scheduler is not None:
            self.scheduler.step()
        return value


def get_proposal_requires_grad_fn(target: float = 5.0, num_steps: int = 1000) -> Callable[[int], bool]:
    """Whether to train the proposals in a step. The pause between two grows to ``target`` steps."""
    waited = 0

    def is_due(step: int) -> bool:
        nonlocal waited
        due = waited > target * min(step / num_steps, 1)
        waited = 1 if due else waited + 1
        return due

    return is_due
