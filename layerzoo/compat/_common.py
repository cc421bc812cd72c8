"""Conversions that several adapters need."""

import torch
from torch import Tensor

from layerzoo import ops
from layerzoo.ops._checks import as_count, as_radius
from layerzoo.ops._search import MAX_SPATIAL_DIMENSIONS, as_neighbors, checked_clouds, widened
from layerzoo.reference import knn as reference


def first_in_ball(
    query: Tensor,
    points: Tensor,
    radius: float,
    k: int,
    query_lengths: Tensor | None = None,
    lengths: Tensor | None = None,
) -> ops.Neighbors:
    """`ops.ball_query`, or plain PyTorch in more dimensions than it takes."""
    shape: tuple[int, ...] = getattr(points, "shape", ())  # both paths check it
    if len(shape) != 3 or shape[2] <= MAX_SPATIAL_DIMENSIONS:
        return ops.ball_query(
            query, points, radius, k, query_lengths=query_lengths, lengths=lengths
        )
    query, points = widened(*checked_clouds(query, points, query_lengths, lengths))
    options = as_radius(radius), as_count("k", k), True, query_lengths, lengths
    found = reference.ball_query(query.detach(), points.detach(), *options)
    return as_neighbors(query, points, *found)


def past_length(lengths: Tensor, size: int) -> Tensor:
    """(B, size), true from `lengths[b]` on."""
    return torch.arange(size, device=lengths.device) >= lengths.unsqueeze(1)
