"""The chamfer distance and its gradient in plain PyTorch."""

import math

import torch
from torch import Tensor

from layerzoo.reference.knn import knn
from layerzoo.reference.packed import as_rows, cloud_of_rows
from layerzoo.reference.pairs import counted_pairs, lengths_of, packed_pairs, reduce_pairs

# Shrinks the difference of any two finite numbers until its square fits.
_SHRINK = {torch.float32: 2.0**-80, torch.float64: 2.0**-530}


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
    x_share, y_share = ((grad / count.clamp(min=1))[:, None] for count in (n, m))
    x_own, y_chosen = _pulls(x_share, _counted(x, n, m), x, y, x_nearest, metric)
    y_own, x_chosen = _pulls(y_share, _counted(y, m, n), y, x, y_nearest, metric)
    return x_own + x_chosen, y_own + y_chosen


def chamfer_distance_packed(
    x: Tensor, y: Tensor, x_offsets: Tensor, y_offsets: Tensor, metric: str, reduction: str
) -> tuple[Tensor, Tensor, Tensor]:
    """The nearest indices are rows of the other batch."""
    losses = x.new_zeros(len(x_offsets) - 1)
    x_nearest, y_nearest = (rows.new_full((len(rows),), -1, dtype=torch.int64) for rows in (x, y))
    for b, xs, ys in packed_pairs(x, y, x_offsets, y_offsets):
        losses[b], in_y, in_x = chamfer_distance(
            x[None, xs], y[None, ys], None, None, metric, "sum"
        )
        x_nearest[xs], y_nearest[ys] = as_rows(in_y[0], ys.start), as_rows(in_x[0], xs.start)
    return reduce_pairs(losses, x_offsets.diff(), y_offsets.diff(), reduction), x_nearest, y_nearest


def chamfer_distance_packed_backward(
    grad: Tensor,
    x: Tensor,
    y: Tensor,
    x_offsets: Tensor,
    y_offsets: Tensor,
    x_nearest: Tensor,
    y_nearest: Tensor,
    metric: str,
    reduction: str,
    deterministic: bool,
) -> tuple[Tensor, Tensor]:
    """Autograd can differentiate this to any order."""
    n, m = x_offsets.diff(), y_offsets.diff()
    if reduction == "mean":
        grad = grad / counted_pairs(n.shape[0], n, m)

    def pulls(points: Tensor, others: Tensor, offsets: Tensor, nearest: Tensor) -> list[Tensor]:
        pair = cloud_of_rows(offsets, points.shape[0])
        share = (grad / offsets.diff().clamp(min=1)).index_select(0, pair)
        as_one = (share, ((n > 0) & (m > 0))[pair], points, others, nearest)
        share, counted, points, others, nearest = (tensor.unsqueeze(0) for tensor in as_one)
        return [pull.squeeze(0) for pull in _pulls(share, counted, points, others, nearest, metric)]

    x_own, y_chosen = pulls(x, y, x_offsets, x_nearest)
    y_own, x_chosen = pulls(y, x, y_offsets, y_nearest)
    return x_own + x_chosen, y_own + y_chosen


def _counted(points: Tensor, n: Tensor, m: Tensor) -> Tensor:
    """(B, N): the rows within their cloud's length `n`, unless the other cloud is empty."""
    return torch.arange(points.shape[1], device=points.device) < (n * (m > 0))[:, None]


def _mean_distance(
    points: Tensor, others: Tensor, n: Tensor, m: Tensor, metric: str
) -> tuple[Tensor, Tensor]:
    nearest, squared = (found[..., 0] for found in knn(points, others, 1, n, m))
    counted, count = _counted(points, n, m), n.clamp(min=1)[:, None]
    shares = (squared.sqrt() if metric == "euclidean" else squared) / count
    lost = counted & (nearest < 0)
    if lost.is_cuda or lost.any():  # Their squares may have overflowed. A GPU isn't waited for.
        shrink = _SHRINK[points.dtype]
        far, shrunk = (found[..., 0] for found in knn(points * shrink, others * shrink, 1, n, m))
        terms = shrunk.sqrt() if metric == "euclidean" else shrunk / shrink
        nearest, shares = far.where(lost, nearest), (terms / count / shrink).where(lost, shares)
    return shares.masked_fill(points.isnan().any(2), math.nan).where(counted, 0).sum(1), nearest


def _pulls(
    share: Tensor, counted: Tensor, points: Tensor, others: Tensor, nearest: Tensor, metric: str
) -> tuple[Tensor, Tensor]:
    """The gradients, in `points` and in `others`, of the distances from `points` times `share`."""
    found = (nearest >= 0)[..., None]
    # A spare row in front serves the points without a neighbour.
    others = torch.nn.functional.pad(others, (0, 0, 1, 0))
    rows = (nearest + 1)[..., None].expand_as(points)
    offset = (points - others.gather(1, rows)).where(found, 0)
    if metric == "euclidean":
        overflows = offset.square().sum(2, keepdim=True).isinf()
        shrink = _SHRINK[points.dtype]
        offset = (points * shrink - others.gather(1, rows) * shrink).where(overflows, offset)
        squared = offset.square().sum(2, keepdim=True)
        slope = (offset / squared.where(squared > 0, 1).sqrt()).where(squared > 0, 0)
    else:
        slope = 2 * offset
    pull = slope * share[..., None]
    chosen = torch.zeros_like(others).scatter_add(1, rows, -pull)[:, 1:]
    return pull.masked_fill(counted[..., None] & ~found, math.nan), chosen
