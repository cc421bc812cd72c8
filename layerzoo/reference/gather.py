"""gather_neighbors and its adjoint in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from layerzoo.reference.common import check_range, widen


def gather_neighbors(features: Tensor, index: Tensor) -> Tensor:
    channels = features.shape[2]
    rows = _padded_rows(index, features.shape[1], channels)
    return F.pad(features, (0, 0, 1, 0)).gather(1, rows).view(*index.shape, channels)


def scatter_neighbors(
    values: Tensor,
    index: Tensor,
    weights: Tensor | None,
    winners: Tensor | None,
    points: int,
    deterministic: bool,
) -> Tensor:
    clouds, _, channels = values.shape
    terms = widen(values).unsqueeze(2).expand(*index.shape, channels)
    if weights is not None:
        terms = terms * weights.unsqueeze(3)
    if winners is not None:
        slots = torch.arange(index.shape[2], device=index.device)
        terms = terms.where(winners.unsqueeze(2) == slots.unsqueeze(1), 0)
    sums = terms.new_zeros(clouds, points + 1, channels)
    sums = sums.scatter_add(1, _padded_rows(index, points, channels), terms.flatten(1, 2))
    return sums[:, 1:].to(values.dtype)


def _padded_rows(index: Tensor, points: int, channels: int) -> Tensor:
    """Rows of an array that has a spare one in front, which serves the empty slots."""
    check_range("index", index, -1, points - 1)
    return (index.to(torch.int64) + 1).flatten(1).unsqueeze(2).expand(-1, -1, channels)
