"""The reductions over neighbourhoods in plain PyTorch, by way of a (B, M, K, C) tensor."""

import torch
import torch.nn.functional as F
from torch import Tensor

from layerzoo.reference.common import widen
from layerzoo.reference.gather import gather_neighbors


def sum_neighbors(features: Tensor, index: Tensor, weights: Tensor | None, mean: bool) -> Tensor:
    is_filled = (index >= 0).unsqueeze(3)
    terms = gather_neighbors(widen(features), index)
    if weights is not None:
        terms = terms * weights.unsqueeze(3).where(is_filled, 0)
    total = terms.sum(2)
    return (total / is_filled.sum(2).clamp(min=1) if mean else total).to(features.dtype)


def max_neighbors(features: Tensor, index: Tensor, smallest: bool) -> tuple[Tensor, Tensor]:
    index = F.pad(index, (1, 0), value=-1)  # an empty slot in front wins where no other can
    is_filled = (index >= 0).unsqueeze(3)
    values = gather_neighbors(features, index)
    scores = (-values if smallest else values).where(is_filled, -torch.inf)
    is_best = is_filled & ((scores == scores.amax(2, keepdim=True)) | scores.isnan())
    first = is_best.to(torch.uint8).argmax(2, keepdim=True)
    return values.gather(2, first).squeeze(2), (first.squeeze(2) - 1).to(torch.int32)


def dot_neighbors(features: Tensor, index: Tensor, rows: Tensor) -> Tensor:
    dots = (gather_neighbors(widen(features), index) * widen(rows).unsqueeze(2)).sum(3)
    return dots.where(index >= 0, 0)
