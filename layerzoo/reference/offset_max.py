"""NeighborPool's max over features and encoded offsets, in plain PyTorch."""

import torch
from torch import Tensor

from layerzoo.reference.gather import gather_neighbors


def offset_max(
    features: Tensor, index: Tensor, points: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor]:
    """The maxima, and the slot of each or -1."""
    filled = (index >= 0).unsqueeze(3)
    values = gather_neighbors(features, index) + _offsets(index, points) @ weight.t()
    largest, slot = values.where(filled, -torch.inf).max(dim=2)
    has_any = filled.any(dim=2)
    return largest.where(has_any, 0).to(features.dtype), slot.where(has_any, -1).int()


def weight_gradient(grad: Tensor, index: Tensor, points: Tensor, winners: Tensor) -> Tensor:
    """(3, C)."""
    slots = winners.long().clamp(min=0).unsqueeze(3).expand(-1, -1, -1, 3)
    won = _offsets(index, points).gather(2, slots)
    return (grad.where(winners >= 0, 0).unsqueeze(3) * won).sum((0, 1)).t()


def _offsets(index: Tensor, points: Tensor) -> Tensor:
    offsets = gather_neighbors(points, index) - points.unsqueeze(2)
    return offsets.where((index >= 0).unsqueeze(3), 0)
