"""Finds each query's k nearest points."""

from torch import Tensor

from layerzoo.ops._checks import as_count
from layerzoo.ops._registry import define
from layerzoo.ops._search import (
    MAX_SPATIAL_DIMENSIONS,
    Neighbors,
    as_neighbors,
    checked_clouds,
    fake_neighbors,
    widened,
)
from layerzoo.ops.feature_knn import feature_knn
from layerzoo.reference import knn as reference


def knn(
    query: Tensor,
    points: Tensor,
    k: int,
    *,
    query_lengths: Tensor | None = None,
    lengths: Tensor | None = None,
    exclude_self: bool = False,
) -> Neighbors:
    """The k points nearest to each query, nearest first, with ties going to the lowest index.

    Up to eight dimensions the search is exact, and every device finds the same indices. A point
    with a NaN or inf coordinate is never found, and as a query it finds nothing.

    Args:
        query: (B, M, D).
        points: (B, N, D).
        k: may exceed N; spare slots are empty.
        query_lengths, lengths: (B,), the number of rows of each cloud that count.
        exclude_self: skips point `i` for query `i`.

    Returns:
        `(index, squared_distance)`, each (B, M, k).
    """
    query, points = checked_clouds(query, points, query_lengths, lengths)
    options = (as_count("k", k), query_lengths, lengths, bool(exclude_self))
    if points.shape[2] > MAX_SPATIAL_DIMENSIONS:
        return as_neighbors(query, points, *feature_knn(query, points, *options))
    query, points = widened(query, points)
    return as_neighbors(query, points, *_knn(query, points, *options))


_knn = define(
    "knn(Tensor query, Tensor points, SymInt k, Tensor? query_lengths, Tensor? lengths, "
    'bool exclude_self, str method="auto") -> (Tensor, Tensor)',
    library="knn",
    reference=reference.knn,
    fake=lambda query, points, k, *_: fake_neighbors(query, k),
    per_cloud=True,
)
