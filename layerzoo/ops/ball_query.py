"""Finds points within a radius of each query."""

from torch import Tensor

from layerzoo.ops._checks import as_count, as_radius, check_choice
from layerzoo.ops._packed import is_packed, refuse_lengths, refuse_offsets
from layerzoo.ops._registry import define
from layerzoo.ops._search import (
    Neighbors,
    as_batches_of_one,
    as_neighbors,
    check_spatial,
    checked_packed_clouds,
    checked_spatial_clouds,
    fake_neighbors,
    of_only_cloud,
    search_rows,
    widened,
)
from layerzoo.reference import knn as reference


def ball_query(
    query: Tensor,
    points: Tensor,
    radius: float,
    k: int,
    *,
    select: str = "first",
    query_lengths: Tensor | None = None,
    lengths: Tensor | None = None,
    query_offsets: Tensor | None = None,
    offsets: Tensor | None = None,
) -> Neighbors:
    """Up to k points strictly inside the ball around each query.

    A point with a NaN or inf coordinate is never found, and as a query it finds nothing.

    Args:
        query: (B, M, D), or packed (Q, D), with D at most 8.
        points: (B, N, D), or packed (P, D).
        radius: 0 or more.
        k: the number of slots; spare ones are empty.
        select: "first" takes the lowest indices in index order, as PointNet++ does; "nearest"
            takes the nearest points, nearest first.
        query_lengths, lengths: (B,), the number of rows of each padded cloud that count.
        query_offsets, offsets: (B + 1,), where each packed cloud starts, and the last one ends.
            Where the queries are the points, `offsets` is enough.

    Returns:
        `(index, squared_distance)`, each (B, M, k), or (Q, k) with indices that are rows of
        the packed batch.
    """
    check_choice("select", select, ("first", "nearest"))
    if is_packed(query):
        refuse_lengths(query_lengths=query_lengths, lengths=lengths)
        return _packed_ball_query(query, points, radius, k, select, query_offsets, offsets)
    if offsets is not None or query_offsets is not None:
        refuse_offsets(offsets=offsets, query_offsets=query_offsets)
    query, points = checked_spatial_clouds(query, points, query_lengths, lengths)
    options = (as_radius(radius), as_count("k", k), select == "first", query_lengths, lengths)
    return as_neighbors(query, points, *_ball_query(query, points, *options))


def _packed_ball_query(
    query: Tensor,
    points: Tensor,
    radius: float,
    k: int,
    select: str,
    query_offsets: Tensor | None,
    offsets: Tensor | None,
) -> Neighbors:
    query, points, bounds = checked_packed_clouds(query, points, query_offsets, offsets)
    if bounds is None:
        clouds = as_batches_of_one(query, points)
        return of_only_cloud(ball_query(*clouds, radius, k, select=select))
    check_spatial(points)
    query, points = widened(query, points)
    options = (as_radius(radius), as_count("k", k), select == "first", False)
    return as_neighbors(query, points, *search_rows(query, points, *bounds, *options))


_ball_query = define(
    "ball_query(Tensor query, Tensor points, float radius, SymInt k, bool by_index, "
    'Tensor? query_lengths, Tensor? lengths, str method="auto") -> (Tensor, Tensor)',
    library="neighbor_search",
    reference=reference.ball_query,
    fake=lambda query, points, radius, k, *_: fake_neighbors(query, k),
    per_cloud=True,
)
