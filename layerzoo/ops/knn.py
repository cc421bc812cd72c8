"""Finds each query's k nearest points."""

import math

from torch import Tensor

from layerzoo.ops._checks import as_count
from layerzoo.ops._packed import is_packed, refuse_lengths, refuse_offsets
from layerzoo.ops._registry import define
from layerzoo.ops._search import (
    MAX_SPATIAL_DIMENSIONS,
    Neighbors,
    as_batches_of_one,
    as_neighbors,
    checked_clouds,
    checked_packed_clouds,
    fake_neighbors,
    of_only_cloud,
    search_rows,
    widened,
)
from layerzoo.ops.feature_knn import feature_knn, feature_knn_rows
from layerzoo.reference import knn as reference


def knn(
    query: Tensor,
    points: Tensor,
    k: int,
    *,
    query_lengths: Tensor | None = None,
    lengths: Tensor | None = None,
    query_offsets: Tensor | None = None,
    offsets: Tensor | None = None,
    exclude_self: bool = False,
) -> Neighbors:
    """The k points nearest to each query, nearest first, with ties going to the lowest index.

    Up to eight dimensions the search is exact, and every device finds the same indices. A point
    with a NaN or inf coordinate is never found, and as a query it finds nothing.

    Args:
        query: (B, M, D), or packed (Q, D).
        points: (B, N, D), or packed (P, D).
        k: may exceed N; spare slots are empty.
        query_lengths, lengths: (B,), the number of rows of each padded cloud that count.
        query_offsets, offsets: (B + 1,), where each packed cloud starts, and the last one ends.
            Where the queries are the points, `offsets` is enough.
        exclude_self: skips a cloud's point `i` for its query `i`.

    Returns:
        `(index, squared_distance)`, each (B, M, k), or (Q, k) with indices that are rows of
        the packed batch.
    """
    if is_packed(query):
        refuse_lengths(query_lengths=query_lengths, lengths=lengths)
        return _packed_knn(query, points, k, query_offsets, offsets, exclude_self)
    if offsets is not None or query_offsets is not None:
        refuse_offsets(offsets=offsets, query_offsets=query_offsets)
    query, points = checked_clouds(query, points, query_lengths, lengths)
    options = (as_count("k", k), query_lengths, lengths, bool(exclude_self))
    if points.shape[2] > MAX_SPATIAL_DIMENSIONS:
        return as_neighbors(query, points, *feature_knn(query, points, *options))
    query, points = widened(query, points)
    return as_neighbors(query, points, *_knn(query, points, *options))


def _packed_knn(
    query: Tensor,
    points: Tensor,
    k: int,
    query_offsets: Tensor | None,
    offsets: Tensor | None,
    exclude_self: bool,
) -> Neighbors:
    query, points, bounds = checked_packed_clouds(query, points, query_offsets, offsets)
    k, exclude_self = as_count("k", k), bool(exclude_self)
    if bounds is None:
        return of_only_cloud(knn(*as_batches_of_one(query, points), k, exclude_self=exclude_self))
    if points.shape[1] > MAX_SPATIAL_DIMENSIONS:
        found = feature_knn_rows(query, points, *bounds, k, exclude_self)
    else:
        query, points = widened(query, points)
        found = search_rows(query, points, *bounds, math.inf, k, False, exclude_self)
    return as_neighbors(query, points, *found)


_knn = define(
    "knn(Tensor query, Tensor points, SymInt k, Tensor? query_lengths, Tensor? lengths, "
    'bool exclude_self, str method="auto") -> (Tensor, Tensor)',
    library="neighbor_search",
    reference=reference.knn,
    fake=lambda query, points, k, *_: fake_neighbors(query, k),
    per_cloud=True,
)
