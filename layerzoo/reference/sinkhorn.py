"""The debiased Sinkhorn divergence and its gradient, one pair of clouds at a time."""

import math

import torch
from torch import Tensor

from layerzoo.reference.pairs import lengths_of, packed_pairs

# A blur below this share of the first scale would overflow 1 / blur**2 in float32.
_FINEST_SCALE = 2.0**-50
_ROWS_AT_ONCE = 1024


def sinkhorn_divergence(
    x: Tensor,
    y: Tensor,
    x_lengths: Tensor | None,
    y_lengths: Tensor | None,
    blur: float,
    scaling: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each pair's divergence `(B,)` and its gradients in `x` and `y`."""
    divergence = x.new_zeros(len(x))
    x_gradient, y_gradient = x.new_zeros(x.shape), y.new_zeros(y.shape)
    counts = torch.stack(
        [lengths_of("x_lengths", x, x_lengths), lengths_of("y_lengths", y, y_lengths)], dim=1
    )
    for b, (n, m) in enumerate(counts.tolist()):
        if n and m:
            solution = _solve_pair(x[b, :n], y[b, :m], blur, scaling)
            divergence[b], x_gradient[b, :n], y_gradient[b, :m] = solution
    return divergence, x_gradient, y_gradient


def sinkhorn_divergence_packed(
    x: Tensor, y: Tensor, x_offsets: Tensor, y_offsets: Tensor, blur: float, scaling: float
) -> tuple[Tensor, Tensor, Tensor]:
    divergence = x.new_zeros(len(x_offsets) - 1)
    x_gradient, y_gradient = x.new_zeros(x.shape), y.new_zeros(y.shape)
    for b, xs, ys in packed_pairs(x, y, x_offsets, y_offsets):
        divergence[b], x_gradient[xs], y_gradient[ys] = _solve_pair(x[xs], y[ys], blur, scaling)
    return divergence, x_gradient, y_gradient


def _solve_pair(x: Tensor, y: Tensor, blur: float, scaling: float) -> tuple[Tensor, Tensor, Tensor]:
    low, high = torch.cat([x, y]).aminmax(dim=0)
    diagonal = math.dist(low.tolist(), high.tolist())
    if not math.isfinite(diagonal):
        return x.new_full((), math.nan), torch.full_like(x, math.nan), torch.full_like(y, math.nan)

    start = max(diagonal, blur, torch.finfo(x.dtype).tiny)
    end = max(blur, start * _FINEST_SCALE)
    count = math.ceil(math.log(end / start) / math.log(scaling) - 1e-9)
    scales = [start, *(start * scaling**step for step in range(count)), end]

    # Dividing by a power of two is exact, and keeps every square in range.
    unit = 2.0 ** math.frexp(start)[1]
    x, y = x / unit, y / unit
    # Four potentials: each cloud's towards the other and towards itself. A potential is updated
    # from its partner, which lives on the cloud it points to.
    problems = [(x, y, 1), (y, x, 0), (x, x, 2), (y, y, 3)]

    def update(potentials: list[Tensor], scale: float) -> list[tuple[Tensor, Tensor]]:
        epsilon = (scale / unit) ** 2
        return [_softmin(rows, to, potentials[partner], epsilon) for rows, to, partner in problems]

    zeros = [rows.new_zeros(len(rows)) for rows, _, _ in problems]
    potentials = [new for new, _ in update(zeros, start)]
    for scale in scales:
        updated = update(potentials, scale)
        potentials = [(old + new) / 2 for old, (new, _) in zip(potentials, updated, strict=True)]
    (xy, xy_slope), (yx, yx_slope), (xx, xx_slope), (yy, yy_slope) = update(potentials, end)
    return (
        ((xy - xx).mean() + (yx - yy).mean()) * unit * unit,
        (xy_slope - xx_slope) / len(x) * unit,
        (yx_slope - yy_slope) / len(y) * unit,
    )


def _softmin(rows: Tensor, to: Tensor, potential: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """Return each row's soft minimum over `to` of cost minus potential, and its gradient."""
    values, slopes = [], []
    for some in rows.split(_ROWS_AT_ONCE):
        offset = some[:, None] - to
        score = (potential - offset.square().sum(-1) / 2) / epsilon
        values.append(-epsilon * (score.logsumexp(1) - math.log(len(to))))
        slopes.append((score.softmax(1)[..., None] * offset).sum(1))
    return torch.cat(values), torch.cat(slopes)
