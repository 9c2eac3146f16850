"""The interface of pointnet2_ops' module: features are ``[B, C, N]``, and indices are int32 and never -1."""

import math

import torch
from torch import Tensor, nn

import myop
from myop.compat._clouds import padded_with_first

__all__ = [
    "BallQuery",
    "FurthestPointSampling",
    "GatherOperation",
    "GroupAll",
    "GroupingOperation",
    "QueryAndGroup",
    "ThreeInterpolate",
    "ThreeNN",
    "ball_query",
    "furthest_point_sample",
    "gather_operation",
    "grouping_operation",
    "three_interpolate",
    "three_nn",
]


def _check_clouds(name: str, xyz: Tensor) -> None:
    if xyz.dim() != 3 or xyz.shape[2] != 3:
        raise RuntimeError(f"pointnet2_utils: {name} must be [B, N, 3], got {list(xyz.shape)}")


def _or_none(index: Tensor, points: int) -> Tensor:
    """An empty cloud has no point 0 to stand in for a missing one."""
    return index if points > 0 else index.masked_fill(index == 0, -1)


def furthest_point_sample(xyz: Tensor, npoint: int, skip_origin: bool = True) -> Tensor:
    """Indices ``[B, npoint]`` into ``xyz`` ``[B, N, 3]``. The first is repeated once all positions are taken.

    With ``skip_origin``, as in pointnet2_ops, no point but the first is picked if its squared distance from
    the origin is at most 0.001. OpenPCDet and mmcv have no such rule.
    """
    _check_clouds("xyz", xyz)
    if skip_origin:
        x, y, z = xyz.detach().to(torch.promote_types(xyz.dtype, torch.float32)).unbind(-1)
        skipped = (x * x + y * y + z * z <= 1e-3) & (torch.arange(xyz.shape[1], device=xyz.device) > 0)
        xyz = xyz.masked_fill(skipped[..., None], math.nan)
    picks = myop.farthest_point_sample(xyz, npoint)
    centres = myop.group_points(xyz.detach(), picks.unsqueeze(-1)).squeeze(2)
    repeats = myop.knn(centres, centres, 1)[1].squeeze(2) != torch.arange(npoint, device=xyz.device)
    return padded_with_first(picks.masked_fill(repeats, -1))


def grouping_operation(features: Tensor, idx: Tensor) -> Tensor:
    """From ``features`` ``[B, C, N]`` and ``idx`` ``[B, M, K]`` to ``[B, C, M, K]``."""
    index = _or_none(idx, features.shape[-1])
    return myop.group_points(features.transpose(1, 2), index).permute(0, 3, 1, 2).contiguous()


def gather_operation(features: Tensor, idx: Tensor) -> Tensor:
    """From ``features`` ``[B, C, N]`` and ``idx`` ``[B, M]`` to ``[B, C, M]``."""
    return grouping_operation(features, idx.unsqueeze(-1)).squeeze(-1)


def three_nn(unknown: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
    """The distances, without gradients, from ``unknown`` ``[B, N, 3]`` to the nearest three of ``known``.

    They and the indices are ``[B, N, 3]``. A missing neighbour is 0, at the distance inf.
    """
    _check_clouds("known", known)
    dist2, index = myop.knn(known.detach(), unknown.detach(), 3)
    return dist2.sqrt(), index.clamp(min=0).int()


def three_interpolate(features: Tensor, idx: Tensor, weight: Tensor) -> Tensor:
    """From ``features`` ``[B, C, M]`` to ``[B, C, N]``, by ``idx`` and ``weight`` ``[B, N, 3]``.

    No gradient reaches the weights.
    """
    index = _or_none(idx, features.shape[-1])
    return (
        myop.interpolate_points(features.transpose(1, 2), index, weight.detach()).transpose(1, 2).contiguous()
    )


def ball_query(radius: float, nsample: int, xyz: Tensor, new_xyz: Tensor) -> Tensor:
    """Indices ``[B, M, nsample]`` into ``xyz``, padded with each ball's first, or with 0 if it is empty."""
    _check_clouds("xyz", xyz)
    return padded_with_first(myop.ball_query(xyz, new_xyz, radius, nsample))


# The autograd functions are only ever used through their `apply`.
class FurthestPointSampling:
    apply = staticmethod(furthest_point_sample)


class GatherOperation:
    apply = staticmethod(gather_operation)


class ThreeNN:
    apply = staticmethod(three_nn)


class ThreeInterpolate:
    apply = staticmethod(three_interpolate)


class GroupingOperation:
    apply = staticmethod(grouping_operation)


class BallQuery:
    apply = staticmethod(ball_query)


class QueryAndGroup(nn.Module):
    """Groups the points around each centre: their offsets from it if ``use_xyz``, then their features."""

    def __init__(self, radius: float, nsample: int, use_xyz: bool = True) -> None:
        super().__init__()
        self.radius = float(radius)
        self.nsample = nsample
        self.use_xyz = use_xyz

    def forward(self, xyz: Tensor, new_xyz: Tensor, features: Tensor | None = None) -> Tensor:
        """From ``[B, N, 3]``, ``[B, M, 3]`` and ``[B, C, N]`` to ``[B, 3 + C, M, nsample]``."""
        index = _or_none(ball_query(self.radius, self.nsample, xyz, new_xyz), xyz.shape[1])
        parts: list[Tensor] = []
        if self.use_xyz:
            parts.append(myop.group_points(xyz, index) - new_xyz.unsqueeze(2))
        if features is not None:
            parts.append(myop.group_points(features.transpose(1, 2), index))
        if len(parts) == 0:
            raise ValueError("QueryAndGroup needs features, or else use_xyz")
        return torch.cat([part.permute(0, 3, 1, 2) for part in parts], 1).contiguous()


class GroupAll(nn.Module):
    """Makes one group of all points."""

    def __init__(self, use_xyz: bool = True) -> None:
        super().__init__()
        self.use_xyz = use_xyz

    def forward(self, xyz: Tensor, new_xyz: Tensor | None, features: Tensor | None = None) -> Tensor:
        """From ``[B, N, 3]`` and ``[B, C, N]`` to ``[B, 3 + C, 1, N]``. ``new_xyz`` is not used."""
        positions = xyz.transpose(1, 2)
        if features is None:
            return positions.unsqueeze(2)
        return (torch.cat([positions, features], 1) if self.use_xyz else features).unsqueeze(2)
