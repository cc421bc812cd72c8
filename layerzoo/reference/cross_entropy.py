"""Cross entropy and its gradient in plain PyTorch, with classes along the last dimension."""

from typing import NamedTuple

import torch
from torch import Tensor

from layerzoo.reference.common import check_range, widen


class _Rows(NamedTuple):
    """Per-row values keep a last dimension of 1."""

    counts: Tensor  # the row isn't ignored
    is_target: Tensor
    log_p: Tensor
    miss: Tensor  # 1 - p[target], summed over the other classes so that it stays exact
    pull: Tensor  # each class's weight in the loss
    plain: Tensor  # the loss before its focal factor
    focus: Tensor
    weight: Tensor


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    label_smoothing: float,
    focal_gamma: float,
    reduction: str,
) -> tuple[Tensor, Tensor]:
    rows = _rows(logits, target, weight, ignore_index, label_smoothing, focal_gamma)
    losses = (rows.focus * rows.plain).where(rows.counts, 0).squeeze(-1)
    total_weight = rows.weight.where(rows.counts, 0).sum()
    if reduction == "none":
        return losses, total_weight
    return losses.sum() / total_weight if reduction == "mean" else losses.sum(), total_weight


def cross_entropy_backward(
    grad: Tensor,
    total_weight: Tensor,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    label_smoothing: float,
    focal_gamma: float,
    reduction: str,
) -> Tensor:
    rows = _rows(logits, target, weight, ignore_index, label_smoothing, focal_gamma)
    p = rows.log_p.exp()
    slope = rows.pull.sum(-1, keepdim=True) * p - rows.pull
    if focal_gamma > 0:
        # d(miss) / miss, which stays finite where miss**(gamma - 1) doesn't.
        hit = p.where(rows.is_target, 0).sum(-1, keepdim=True)
        others = p / rows.miss.where(_is_resolved(rows.miss), 1)
        plain = rows.plain.where(hit > 0, 0)
        slope = slope + focal_gamma * plain * hit * others.where(~rows.is_target, -1)
    upstream = grad.unsqueeze(-1).where(rows.counts, 0)
    if reduction == "mean":
        upstream = upstream / total_weight.where(rows.counts, 1)
    return (upstream * rows.focus * slope).to(logits.dtype)


def _is_resolved(miss: Tensor) -> Tensor:
    """False where 1 / miss², which a second derivative forms, would overflow. True for NaN."""
    return ~(miss < torch.finfo(miss.dtype).tiny ** 0.5)


def _rows(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    smoothing: float,
    gamma: float,
) -> _Rows:
    classes = logits.shape[-1]
    counts = (target != ignore_index).unsqueeze(-1)
    labels = target.unsqueeze(-1).where(counts, 0)
    check_range("target", labels, 0, max(classes, 1) - 1)
    is_target = labels == torch.arange(classes, device=logits.device)
    log_p = widen(logits).where(counts, 0).log_softmax(-1)
    weights = log_p.new_ones(classes) if weight is None else weight
    pull = weights * (is_target.to(log_p.dtype) * (1 - smoothing) + smoothing / max(classes, 1))
    # Without smoothing, a logit of -inf in another class is harmless.
    plain = -(pull * (log_p if smoothing else log_p.where(is_target, 0))).sum(-1, keepdim=True)
    miss = log_p.exp().where(~is_target, 0).sum(-1, keepdim=True)
    focus = torch.ones_like(miss)
    if gamma > 0:
        resolved = _is_resolved(miss)
        focus = (miss.where(resolved, 1) ** gamma).where(resolved, miss.detach() ** gamma)
    own_weight = weights.where(is_target, 0).sum(-1, keepdim=True)
    return _Rows(counts, is_target, log_p, miss, pull, plain, focus, own_weight)
