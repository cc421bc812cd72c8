"""neighbor_fill and its gradient in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from layerzoo.reference.common import check_range, widen

Maps = tuple[Tensor, Tensor, Tensor]


def neighbor_fill(x: Tensor, y: Tensor, z: Tensor, neighbors: Tensor) -> Maps:
    slots = _slots(neighbors, x.shape[2])

    def fill(features: Tensor) -> Tensor:
        # A column of zeros in front serves the empty slots, and makes the table 0-based.
        return F.pad(features, (1, 0)).gather(2, slots.expand(-1, features.shape[1], -1))

    return fill(x), fill(y), fill(z)


def neighbor_fill_backward(
    x: Tensor, y: Tensor, z: Tensor, neighbors: Tensor, points: int, deterministic: bool
) -> Maps:
    slots = _slots(neighbors, points)

    def sum_per_point(grad: Tensor) -> Tensor:
        terms = widen(grad)
        sums = terms.new_zeros(*grad.shape[:2], points + 1)
        return sums.scatter_add(2, slots.expand_as(grad), terms)[:, :, 1:].to(grad.dtype)

    return sum_per_point(x), sum_per_point(y), sum_per_point(z)


def _slots(neighbors: Tensor, points: int) -> Tensor:
    slots = neighbors.to(torch.int64).clamp(min=0).flatten(1).unsqueeze(1)
    check_range("neighbors (1-based)", slots, 0, points)
    return slots
