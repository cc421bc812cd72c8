"""knn and ball_query over clouds of different lengths that lie end to end, with no padding."""

import math

from torch import Tensor

from layerzoo.ops._checks import (
    as_count,
    as_radius,
    check_floats,
    check_indices,
    check_same_device,
    promote,
)
from layerzoo.ops._registry import define
from layerzoo.ops._search import MAX_SPATIAL_DIMENSIONS, Neighbors, fake_neighbors, widened
from layerzoo.reference import knn as reference


def search_packed(
    query: Tensor,
    points: Tensor,
    query_offsets: Tensor,
    offsets: Tensor,
    k: int,
    *,
    max_length: int,
    radius: float = math.inf,
    by_index: bool = False,
    exclude_self: bool = False,
) -> Neighbors:
    """The k nearest points strictly inside `radius` or, with `by_index`, the k first.

    Args:
        query: (M, D), with D at most 8.
        points: (N, D).
        query_offsets, offsets: (B + 1,); cloud b is rows `offsets[b]:offsets[b + 1]`.
        max_length: no cloud of `points` is longer. The tighter this bound, the faster.
        exclude_self: skips a cloud's point `i` for its query `i`.

    Returns:
        `(index, squared_distance)`, each (M, k). Indices are local to their cloud, and distances
        carry no gradient.
    """
    check_floats("query", query, "M", "D")
    dimensions = query.shape[1]
    if not 1 <= dimensions <= MAX_SPATIAL_DIMENSIONS:
        raise ValueError(
            f"query must have 1 to {MAX_SPATIAL_DIMENSIONS} coordinates, got {dimensions}"
        )
    check_floats("points", points, "N", dimensions)
    check_indices("query_offsets", query_offsets, "B + 1")
    check_indices("offsets", offsets, query_offsets.shape[0])
    check_same_device(query=query, points=points, query_offsets=query_offsets, offsets=offsets)
    clouds = widened(*promote(query, points))
    options = (as_radius(radius), as_count("k", k), by_index, exclude_self)
    return Neighbors(
        *_search_packed(
            *clouds, query_offsets, offsets, as_count("max_length", max_length), *options
        )
    )


_search_packed = define(
    "search_packed(Tensor query, Tensor points, Tensor query_offsets, Tensor offsets, "
    "SymInt max_length, float radius, SymInt k, bool by_index, bool exclude_self, "
    'str method="auto") -> (Tensor, Tensor)',
    library="neighbor_search",
    reference=reference.search_packed,
    fake=lambda query, points, query_offsets, offsets, max_length, radius, k, *_: fake_neighbors(
        query, k
    ),
)
