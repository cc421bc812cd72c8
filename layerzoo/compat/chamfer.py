"""Stands in for the chamfer extension of completion networks, and for kaolin's chamfer distance."""

import math

from torch import Tensor, nn

from layerzoo import ops
from layerzoo.ops._search import as_neighbors
from layerzoo.ops.search_int32 import search_int32

__all__ = ["chamfer_3DDist", "chamfer_distance"]


class chamfer_3DDist(nn.Module):
    """Each point's nearest neighbour in the other cloud."""

    def forward(self, input1: Tensor, input2: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """(B, N, 3) and (B, M, 3) to squared distances (B, N) and (B, M), and int32 indices."""
        distance1, index1 = _nearest(input1, input2)
        distance2, index2 = _nearest(input2, input1)
        return distance1, distance2, index1, index2


def _nearest(query: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    index, distance, narrow = search_int32(query, points, math.inf, 1, by_index=False)
    return as_neighbors(query, points, index, distance)[1].squeeze(2), narrow.squeeze(2)


def chamfer_distance(
    p1: Tensor, p2: Tensor, w1: float | Tensor = 1.0, w2: float | Tensor = 1.0, squared: bool = True
) -> Tensor:
    """`w1` times the mean distance from `p1` to `p2`, plus `w2` times the reverse, as (B,)."""
    if not isinstance(w1, Tensor) and not isinstance(w2, Tensor) and w1 == w2:
        metric = "squared" if squared else "euclidean"
        both = ops.chamfer_distance(p1, p2, metric=metric, reduction="none")
        return both if w1 == 1 else w1 * both
    return w1 * _mean_distance(p1, p2, squared) + w2 * _mean_distance(p2, p1, squared)


def _mean_distance(query: Tensor, points: Tensor, squared: bool) -> Tensor:
    distance = ops.knn(query, points, 1).squared_distance
    if query.shape[1] == 0 or points.shape[1] == 0:  # Such a pair gives 0, as in the op.
        return distance[:, :0].sum(dim=(1, 2))
    if not squared:  # A root has no finite gradient at 0.
        is_apart = distance > 0
        distance = distance.where(is_apart, 1).sqrt().where(is_apart, 0)
    return distance.mean(dim=(1, 2))
