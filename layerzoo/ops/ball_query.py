"""Finds points within a radius of each query."""

from torch import Tensor

from layerzoo.ops._checks import as_count, as_radius, check_choice
from layerzoo.ops._registry import define
from layerzoo.ops._search import Neighbors, as_neighbors, checked_spatial_clouds, fake_neighbors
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
) -> Neighbors:
    """Up to k points strictly inside the ball around each query.

    A point with a NaN or inf coordinate is never found, and as a query it finds nothing.

    Args:
        query: (B, M, D), with D at most 8.
        points: (B, N, D).
        radius: 0 or more.
        k: the number of slots; spare ones are empty.
        select: "first" takes the lowest indices in index order, as PointNet++ does; "nearest"
            takes the nearest points, nearest first.
        query_lengths, lengths: (B,), the number of rows of each cloud that count.

    Returns:
        `(index, squared_distance)`, each (B, M, k).
    """
    query, points = checked_spatial_clouds(query, points, query_lengths, lengths)
    check_choice("select", select, ("first", "nearest"))
    options = (as_radius(radius), as_count("k", k), select == "first", query_lengths, lengths)
    return as_neighbors(query, points, *_ball_query(query, points, *options))


_ball_query = define(
    "ball_query(Tensor query, Tensor points, float radius, SymInt k, bool by_index, "
    'Tensor? query_lengths, Tensor? lengths, str method="auto") -> (Tensor, Tensor)',
    library="knn",
    reference=reference.ball_query,
    fake=lambda query, points, radius, k, *_: fake_neighbors(query, k),
    per_cloud=True,
)
