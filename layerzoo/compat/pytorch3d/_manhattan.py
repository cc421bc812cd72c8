"""Nearest neighbours by Manhattan distance, in plain PyTorch: no kernel ranks by it."""

import math

import torch
from torch import Tensor

from layerzoo import ops
from layerzoo.ops._checks import (
    as_count,
    check_floats,
    check_lengths,
    check_same_device,
    wide_type,
)
from layerzoo.reference.knn import with_nan_padding

_PAIRS_AT_ONCE = 1 << 24


def manhattan_knn(
    p1: Tensor, p2: Tensor, k: int, lengths1: Tensor | None, lengths2: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Indices and differentiable distances, padded as `ops.knn` pads them."""
    check_floats("p1", p1, "B", "P1", "D")
    check_floats("p2", p2, p1.shape[0], "P2", p1.shape[2])
    check_lengths("lengths1", lengths1, p1)
    check_lengths("lengths2", lengths2, p2)
    check_same_device(p1=p1, p2=p2, lengths1=lengths1, lengths2=lengths2)
    k = as_count("K", k)
    dtype = wide_type(torch.promote_types(p1.dtype, p2.dtype))
    p1, p2 = p1.to(dtype), p2.to(dtype)

    query = with_nan_padding("lengths1", p1.detach(), lengths1)
    points = with_nan_padding("lengths2", p2.detach(), lengths2)
    points = torch.cat([points, points.new_full((len(p2), k + 1, p2.shape[2]), math.nan)], dim=1)
    # A compiled graph with a dynamic point count can't hold a loop over it.
    if torch.compiler.is_compiling():
        index = _nearest(query, points, k)
    else:
        rows = max(1, _PAIRS_AT_ONCE // max(1, points.shape[0] * points.shape[1]))
        index = torch.cat([_nearest(part, points, k) for part in query.split(rows, dim=1)], dim=1)

    is_found = index >= 0
    offsets = (p1.unsqueeze(2) - ops.gather_neighbors(p2, index)).where(is_found.unsqueeze(3), 0)
    return index, offsets.abs().sum(3).where(is_found, math.inf)


def _nearest(query: Tensor, points: Tensor, k: int) -> Tensor:
    distances = torch.cdist(query, points, p=1).nan_to_num(nan=math.inf, posinf=math.inf)
    # topk breaks ties at will, so it only finds the last distance that makes the cut. The nearer
    # points are then taken in index order, and after them those at that distance.
    cut = distances.topk(max(k, 1), largest=False).values[:, :, -1:]
    count = points.shape[1]
    earliness = torch.arange(count, 0, -1, dtype=torch.int32, device=points.device)
    priority = torch.where(distances < cut, earliness + count, earliness)
    index = priority.masked_fill(distances > cut, 0).topk(k).indices
    nearest, order = distances.gather(2, index).sort(dim=2, stable=True)
    return index.gather(2, order).masked_fill(nearest.isinf(), -1)
