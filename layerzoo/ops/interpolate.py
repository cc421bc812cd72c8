"""Carries features from one cloud to another by inverse-distance weighting."""

import torch
from torch import Tensor

from layerzoo.ops._checks import as_number, check_floats, check_same_device
from layerzoo.ops._packed import is_packed
from layerzoo.ops.knn import knn
from layerzoo.ops.reduce import reduce_neighbors

_SOFTENING = 1e-8
# Closer than this counts as distance 0, where the gradient of a root would overflow.
_COINCIDENT = 1e-30


def interpolate(
    query: Tensor,
    points: Tensor,
    features: Tensor,
    k: int = 3,
    *,
    power: float = 1.0,
    query_lengths: Tensor | None = None,
    lengths: Tensor | None = None,
    query_offsets: Tensor | None = None,
    offsets: Tensor | None = None,
) -> Tensor:
    """Averages the features of the k nearest points, weighted by `1 / (distance**power + 1e-8)`.

    Differentiable in the features and in both clouds. A query that finds no point gives zeros.

    Args:
        query: (B, M, D), or packed (Q, D).
        points: (B, N, D), or (P, D).
        features: (B, N, C), or (P, C).
        query_lengths, lengths, query_offsets, offsets: as in `knn`.

    Returns:
        (B, M, C), or (Q, C).
    """
    if is_packed(query):
        check_floats("points", points, "P", "D")
    else:
        check_floats("query", query, "B", "M", "D")
        check_floats("points", points, "B", "N", "D")
    check_floats("features", features, *points.shape[:-1], "C")
    check_same_device(points=points, features=features)
    power = as_number("power", power, 0)
    index, squared_distance = knn(
        query,
        points,
        k,
        query_lengths=query_lengths,
        lengths=lengths,
        query_offsets=query_offsets,
        offsets=offsets,
    )
    weights = _weights(squared_distance, index >= 0, power)
    dtype = torch.promote_types(torch.promote_types(query.dtype, points.dtype), features.dtype)
    return reduce_neighbors(features, index, "sum", weights=weights).to(dtype)


def _weights(squared_distance: Tensor, is_found: Tensor, power: float) -> Tensor:
    is_apart = squared_distance > _COINCIDENT
    softening: float | Tensor = _SOFTENING
    if power > 2:  # It could overflow, so a far query measures in units of its nearest distance.
        unit = squared_distance.detach().where(is_found, 1)[..., :1].clamp(min=1)
        negligible = torch.finfo(unit.dtype).max ** (1 / power)
        squared_distance = (squared_distance / unit).clamp(max=negligible)
        softening = _SOFTENING * unit ** (-power / 2)
    powers = squared_distance.where(is_found & is_apart, 1) ** (power / 2)
    costs = powers.where(is_apart, 0.0**power) + softening
    # Relative to the nearest point, which is in slot 0, so that no scale of cloud underflows.
    weights = (costs[..., :1].detach() / costs).where(is_found, 0)
    return weights / weights.sum(-1, keepdim=True).where(is_found[..., :1], 1)
