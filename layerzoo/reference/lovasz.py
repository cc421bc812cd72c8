"""The Lovász extension of the Jaccard loss, and its gradient."""

import torch
from torch import Tensor

from layerzoo.reference.common import check_range


def lovasz(probabilities: Tensor, target: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    """The loss is differentiable here too, since the weights of the errors are constants."""
    classes = probabilities.shape[1]
    counts = target != ignore_index
    check_range("target", target * counts, 0, max(classes - 1, 0))
    hits = counts & (target == torch.arange(classes, device=target.device)[:, None])  # (C, R)
    errors = torch.where(hits, 1 - probabilities.T, probabilities.T)

    order = errors.detach().where(counts, -1).argsort(dim=1, descending=True, stable=True)
    ranked = hits.gather(1, order)
    total = hits.sum(1, keepdim=True)
    earlier = ranked.cumsum(1) - ranked.long()
    joined = (total + torch.arange(target.shape[0], device=target.device) - earlier).to(
        errors.dtype
    )
    # How much each rank adds to the Jaccard loss, in a form that doesn't cancel.
    steps = torch.where(ranked, 1, (total - earlier) / (joined + 1)) / (joined * (total > 0).sum())
    weights = steps.scatter(1, order, steps).where(counts & (total > 0), 0)
    return (weights * errors.where(counts, 0)).sum(), weights.where(~hits, -weights).T
