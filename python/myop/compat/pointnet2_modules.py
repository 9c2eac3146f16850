"""The layers of PointNet++ (Qi et al. 2017), with the interface and ``state_dict`` of pointnet2_ops."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from myop.compat import pointnet2_utils as utils

__all__ = ["PointnetFPModule", "PointnetSAModule", "PointnetSAModuleMSG", "build_shared_mlp"]


def build_shared_mlp(mlp_spec: Sequence[int], bn: bool = True) -> nn.Sequential:
    layers = nn.Sequential()
    for inputs, outputs in itertools.pairwise(mlp_spec):
        norm = [nn.BatchNorm2d(outputs)] if bn else []
        layers.extend([nn.Conv2d(inputs, outputs, 1, bias=not bn), *norm, nn.ReLU(inplace=True)])
    return layers


class PointnetSAModuleMSG(nn.Module):
    """Set abstraction at several scales. With ``npoint=None``, all points are one group."""

    def __init__(
        self,
        npoint: int | None,
        radii: Sequence[float | None],
        nsamples: Sequence[int | None],
        mlps: Sequence[Sequence[int]],
        bn: bool = True,
        use_xyz: bool = True,
    ) -> None:
        super().__init__()
        self.npoint = npoint
        self.groupers = nn.ModuleList()
        self.mlps = nn.ModuleList()
        for radius, nsample, (inputs, *widths) in zip(radii, nsamples, mlps, strict=True):
            if npoint is None:
                self.groupers.append(utils.GroupAll(use_xyz))
            elif radius is None or nsample is None:
                raise ValueError("With npoint, every scale needs a radius and nsample")
            else:
                self.groupers.append(utils.QueryAndGroup(radius, nsample, use_xyz))
            self.mlps.append(build_shared_mlp([inputs + 3 * use_xyz, *widths], bn))

    def forward(self, xyz: Tensor, features: Tensor | None) -> tuple[Tensor | None, Tensor]:
        """From ``[B, N, 3]`` and ``[B, C, N]`` to the centres ``[B, npoint, 3]`` and their features."""
        centres = None
        if self.npoint is not None:
            picks = utils.furthest_point_sample(xyz, self.npoint)
            centres = utils.gather_operation(xyz.mT, picks).mT.contiguous()
        scales = zip(self.groupers, self.mlps, strict=True)
        return centres, torch.cat(
            [mlp(group(xyz, centres, features)).max(3).values for group, mlp in scales], 1
        )


class PointnetSAModule(PointnetSAModuleMSG):
    """Set abstraction at one scale."""

    def __init__(
        self,
        mlp: Sequence[int],
        npoint: int | None = None,
        radius: float | None = None,
        nsample: int | None = None,
        bn: bool = True,
        use_xyz: bool = True,
    ) -> None:
        super().__init__(npoint, [radius], [nsample], [mlp], bn, use_xyz)


class PointnetFPModule(nn.Module):
    """Feature propagation, from the ``known`` points to the ``unknown`` ones."""

    def __init__(self, mlp: Sequence[int], bn: bool = True) -> None:
        super().__init__()
        self.mlp = build_shared_mlp(mlp, bn)

    def forward(
        self, unknown: Tensor, known: Tensor | None, unknow_feats: Tensor | None, known_feats: Tensor
    ) -> Tensor:
        """Without ``known``, its features ``[B, C, 1]`` are global ones that every point gets."""
        if known is None:
            features = known_feats.expand(-1, -1, unknown.shape[1])
        else:
            distances, index = utils.three_nn(unknown, known)
            weights = 1 / (distances + 1e-8)
            features = utils.three_interpolate(known_feats, index, weights / weights.sum(2, keepdim=True))
        if unknow_feats is not None:
            features = torch.cat([features, unknow_feats], 1)
        return self.mlp(features.unsqueeze(3)).squeeze(3)
