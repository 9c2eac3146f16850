"""Sampling, searching and gathering in batches of point clouds. The index -1 means none."""

from torch import Tensor

from myop._library import operator

_farthest_point_sample = operator("farthest_point_sample")
_knn = operator("knn")
_ball_query = operator("ball_query")
_group_points = operator("group_points")
_interpolate_points = operator("interpolate_points")


def farthest_point_sample(points: Tensor, count: int, lengths: Tensor | None = None) -> Tensor:
    """Starts at the first finite point, and then picks the one that is farthest from all picks so far.

    Args:
        points: ``[B, N, 3]``. One that is not finite is never picked.
        count: How many to pick from each cloud.
        lengths: ``[B]``, how many points of each cloud are real.

    Returns:
        Indices ``[B, count]``, all different, and padded with -1 where a cloud runs out.
    """
    return _farthest_point_sample(points, count, lengths)


def knn(points: Tensor, queries: Tensor, k: int, lengths: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The k nearest points to each query, exactly, and the nearest first.

    Args:
        points: ``[B, N, 3]``. One that is not finite is never found.
        queries: ``[B, M, 3]``. One that is not finite finds nothing.
        k: Any number of neighbours.
        lengths: ``[B]``, how many points of each cloud are real.

    Returns:
        Squared distances, which have gradients, and indices. Each is ``[B, M, k]``, padded with inf or -1.
    """
    return _knn(points, queries, k, lengths)


def ball_query(
    points: Tensor, queries: Tensor, radius: float, k: int, lengths: Tensor | None = None
) -> Tensor:
    """The first k points, by index, that are nearer to each query than ``radius``.

    The other arguments are those of :func:`knn`. It returns indices ``[B, M, k]``, padded with -1.
    """
    return _ball_query(points, queries, radius, k, lengths)


def group_points(features: Tensor, index: Tensor) -> Tensor:
    """Gathers ``features`` ``[B, N, C]`` by ``index`` ``[B, M, K]``, as ``[B, M, K, C]``. -1 gives zeros."""
    return _group_points(features, index)


def interpolate_points(features: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum of each row's gathered features.

    Args:
        features: ``[B, N, C]``.
        index: ``[B, M, K]``. An entry of -1 adds nothing, whatever its weight.
        weights: ``[B, M, K]``, of any floating type.

    Returns:
        ``[B, M, C]``, of the features' type.
    """
    return _interpolate_points(features, index, weights)
