"""The chamfer distance and its gradient in plain PyTorch."""

import math

import torch
from torch import Tensor

from layerzoo.reference.knn import knn
from layerzoo.reference.pairs import counted_pairs, lengths_of, reduce_pairs


def chamfer_distance(
    x: Tensor,
    y: Tensor,
    x_lengths: Tensor | None,
    y_lengths: Tensor | None,
    metric: str,
    reduction: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the loss and each point's nearest index in the other cloud, (B, N) and (B, M)."""
    n, m = lengths_of("x_lengths", x, x_lengths), lengths_of("y_lengths", y, y_lengths)
    x_mean, x_nearest = _mean_distance(x, y, n, m, metric)
    y_mean, y_nearest = _mean_distance(y, x, m, n, metric)
    return reduce_pairs(x_mean + y_mean, x_lengths, y_lengths, reduction), x_nearest, y_nearest


def chamfer_distance_backward(
    grad: Tensor,
    x: Tensor,
    y: Tensor,
    x_lengths: Tensor | None,
    y_lengths: Tensor | None,
    x_nearest: Tensor,
    y_nearest: Tensor,
    metric: str,
    reduction: str,
    deterministic: bool,
) -> tuple[Tensor, Tensor]:
    """Autograd can differentiate this to any order."""
    n, m = lengths_of("x_lengths", x, x_lengths), lengths_of("y_lengths", y, y_lengths)
    if reduction == "mean":
        grad = grad / counted_pairs(x.shape[0], x_lengths, y_lengths)
    x_own, y_chosen = _pulls(grad, x, y, n, m, x_nearest, metric)
    y_own, x_chosen = _pulls(grad, y, x, m, n, y_nearest, metric)
    return x_own + x_chosen, y_own + y_chosen


def _counted(points: Tensor, n: Tensor, m: Tensor) -> Tensor:
    """(B, N): the rows within their cloud's length `n`, unless the other cloud is empty."""
    return torch.arange(points.shape[1], device=points.device) < (n * (m > 0))[:, None]


def _mean_distance(
    points: Tensor, others: Tensor, n: Tensor, m: Tensor, metric: str
) -> tuple[Tensor, Tensor]:
    nearest, squared = (found[..., 0] for found in knn(points, others, 1, n, m))
    squared = squared.masked_fill(points.isnan().any(2), math.nan)
    terms = squared.sqrt() if metric == "euclidean" else squared
    return terms.where(_counted(points, n, m), 0).sum(1) / n.clamp(min=1), nearest


def _pulls(
    grad: Tensor, points: Tensor, others: Tensor, n: Tensor, m: Tensor, nearest: Tensor, metric: str
) -> tuple[Tensor, Tensor]:
    """The gradients, in `points` and in `others`, of the mean distance from `points`."""
    found = (nearest >= 0)[..., None]
    # A spare row in front serves the points without a neighbour.
    others = torch.nn.functional.pad(others, (0, 0, 1, 0))
    rows = (nearest + 1)[..., None].expand_as(points)
    offset = (points - others.gather(1, rows)).where(found, 0)
    if metric == "euclidean":
        squared = offset.square().sum(2, keepdim=True)
        slope = (offset / squared.where(squared > 0, 1).sqrt()).where(squared > 0, 0)
    else:
        slope = 2 * offset
    pull = slope * (grad / n.clamp(min=1))[:, None, None]
    chosen = torch.zeros_like(others).scatter_add(1, rows, -pull)[:, 1:]
    return pull.masked_fill(_counted(points, n, m)[..., None] & ~found, math.nan), chosen
