"""A batch of pairs of clouds, some of which may be empty."""

import torch
from torch import Tensor

from layerzoo.reference.common import check_range
from layerzoo.reference.packed import cloud_slices


def lengths_of(name: str, points: Tensor, lengths: Tensor | None) -> Tensor:
    if lengths is None:
        return points.new_full(points.shape[:1], points.shape[1], dtype=torch.int64)
    check_range(name, lengths, 0, points.shape[1], ValueError)
    return lengths.long()


def packed_pairs(
    x: Tensor, y: Tensor, x_offsets: Tensor, y_offsets: Tensor
) -> list[tuple[int, slice, slice]]:
    """The number and the rows of each pair that has no empty cloud."""
    sides = (
        cloud_slices("x_offsets", x_offsets, len(x)),
        cloud_slices("y_offsets", y_offsets, len(y)),
    )
    return [
        (pair, xs, ys)
        for pair, (xs, ys) in enumerate(zip(*sides, strict=True))
        if xs.start < xs.stop and ys.start < ys.stop
    ]


def counted_pairs(clouds: int, x_lengths: Tensor | None, y_lengths: Tensor | None) -> Tensor | int:
    """What a mean divides by: the pairs with no empty cloud, or 1 if there is none."""
    counted = [lengths > 0 for lengths in (x_lengths, y_lengths) if lengths is not None]
    return (counted[0] & counted[-1]).sum().clamp(min=1) if counted else max(clouds, 1)


def reduce_pairs(
    losses: Tensor, x_lengths: Tensor | None, y_lengths: Tensor | None, reduction: str
) -> Tensor:
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    return losses.sum() / counted_pairs(losses.shape[0], x_lengths, y_lengths)
