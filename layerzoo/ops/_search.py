"""What knn and ball_query share: their result, their checks and the gradient of their distances."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerzoo.ops._checks import check_floats, check_lengths, check_same_device, promote, wide_type
from layerzoo.ops._packed import check_offsets
from layerzoo.ops._registry import define
from layerzoo.ops._transforms import is_transformed
from layerzoo.ops.gather import gather_neighbors
from layerzoo.ops.scatter import scatter_slots
from layerzoo.reference import knn as reference

# Up to here, every device rounds distances alike.
MAX_SPATIAL_DIMENSIONS = 8


class Neighbors(NamedTuple):
    """The result of a search. An empty slot has index -1 and distance inf."""

    index: Tensor  # type: ignore[assignment]  # hides tuple.index
    """(B, M, k) int64, local to each cloud; in a packed batch (Q, k), rows of the batch."""

    squared_distance: Tensor
    """Of the same shape, and differentiable in both clouds."""


def checked_clouds(
    query: Tensor, points: Tensor, query_lengths: Tensor | None, lengths: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Both clouds in one dtype."""
    check_floats("query", query, "B", "M", "D")
    clouds, _, dimensions = query.shape
    if dimensions == 0:
        raise ValueError(f"query must have at least one coordinate, got {tuple(query.shape)}")
    if points is not query:
        check_floats("points", points, clouds, "N", dimensions)
    if points.device != query.device or query_lengths is not None or lengths is not None:
        check_lengths("query_lengths", query_lengths, query)
        check_lengths("lengths", lengths, points)
        check_same_device(query=query, points=points, query_lengths=query_lengths, lengths=lengths)
    if points.dtype != query.dtype:
        query, points = promote(query, points)
    return query, points


def checked_packed_clouds(
    query: Tensor, points: Tensor, query_offsets: Tensor | None, offsets: Tensor | None
) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor] | None]:
    """Both batches in one dtype, and the offsets of both, or None for a single cloud."""
    check_floats("query", query, "Q", "D")
    if query.shape[1] == 0:
        raise ValueError(f"query must have at least one coordinate, got {tuple(query.shape)}")
    if points is not query:
        check_floats("points", points, "P", query.shape[1])
    bounds = None
    if offsets is not None:
        check_offsets("offsets", offsets)
        if query_offsets is not None:
            check_offsets("query_offsets", query_offsets, offsets)
        elif query.shape[0] != points.shape[0]:
            raise ValueError(
                "query_offsets are needed unless the queries are the points, "
                f"got {query.shape[0]} queries and {points.shape[0]} points"
            )
        bounds = (offsets if query_offsets is None else query_offsets, offsets)
    elif query_offsets is not None:
        raise ValueError("query_offsets need offsets, which say where each cloud's points are")
    check_same_device(query=query, points=points, query_offsets=query_offsets, offsets=offsets)
    if points.dtype != query.dtype:
        query, points = promote(query, points)
    return query, points, bounds


def as_batches_of_one(query: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """Still one tensor if they were."""
    batch = points.unsqueeze(0)
    return (batch if query is points else query.unsqueeze(0)), batch


def of_only_cloud(found: Neighbors) -> Neighbors:
    return Neighbors(found.index.squeeze(0), found.squared_distance.squeeze(0))


def checked_spatial_clouds(
    query: Tensor, points: Tensor, query_lengths: Tensor | None, lengths: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Both clouds as the searches in up to eight dimensions take them."""
    query, points = widened(*checked_clouds(query, points, query_lengths, lengths))
    check_spatial(points)
    return query, points


def check_spatial(points: Tensor) -> None:
    if points.shape[-1] > MAX_SPATIAL_DIMENSIONS:
        raise ValueError(
            f"points must have at most {MAX_SPATIAL_DIMENSIONS} coordinates, got {points.shape[-1]}"
        )


def widened(query: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """Contiguous, of at least float32, and still one tensor if they were: that search is faster."""
    dtype = wide_type(points.dtype)
    wide = (points if points.dtype == dtype else points.to(dtype)).contiguous()
    if query is points:
        return wide, wide
    return query if query.dtype == dtype else query.to(dtype), wide


def as_neighbors(query: Tensor, points: Tensor, index: Tensor, distance: Tensor) -> Neighbors:
    """The searches know nothing of autograd, so that only calls that need it pay for it."""
    is_recorded = (query.requires_grad or points.requires_grad) and torch.is_grad_enabled()
    if not (is_recorded or is_transformed()):
        return Neighbors(index, distance)
    if index.dim() == 3:
        return Neighbors(index, _neighbor_distance(*widened(query, points), index, distance))
    # Indices are rows of a packed batch, which makes it one cloud from here on.
    as_one = (tensor.unsqueeze(0) for tensor in (*widened(query, points), index, distance))
    return Neighbors(index, _neighbor_distance(*as_one).squeeze(0))


def fake_neighbors(query: Tensor, k: int) -> tuple[Tensor, Tensor]:
    shape = (*query.shape[:-1], k)
    return query.new_empty(shape, dtype=torch.int64), query.new_empty(shape)


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    query, points, index = ctx.saved_tensors
    needs_order = grad.is_cuda and torch.are_deterministic_algorithms_enabled()
    if not (needs_order or torch.is_grad_enabled()):
        return *_neighbor_distance_backward(grad, query, points, index), None, None

    # The same sums, from ops that repeat bit for bit and can be differentiated again.
    filled = index >= 0
    offset = query.unsqueeze(2) - gather_neighbors(points, index)
    pull = (
        2 * torch.where(filled, grad, 0).unsqueeze(3) * torch.where(filled.unsqueeze(3), offset, 0)
    )
    return pull.sum(2), -scatter_slots(pull, index, points.shape[1]), None, None


# knn and ball_query in a packed batch, for up to eight dimensions.
search_rows = define(
    "search_rows(Tensor query, Tensor points, Tensor query_offsets, Tensor offsets, float radius, "
    'SymInt k, bool by_index, bool exclude_self, str method="auto") -> (Tensor, Tensor)',
    library="neighbor_search",
    reference=reference.search_rows,
    fake=lambda query, points, query_offsets, offsets, radius, k, *_: fake_neighbors(query, k),
)
# Copies distances that a search has measured, and ties them to both clouds.
_neighbor_distance = define(
    "neighbor_distance(Tensor query, Tensor points, Tensor index, Tensor squared_distance) "
    "-> Tensor",
    library="neighbor_search",
    reference=reference.neighbor_distance,
    fake=lambda query, points, index, squared_distance: torch.empty_like(squared_distance),
    backward=_backward,
    setup_context=_save,
    per_cloud=True,
)
_neighbor_distance_backward = define(
    "neighbor_distance_backward(Tensor grad, Tensor query, Tensor points, Tensor index) "
    "-> (Tensor, Tensor)",
    library="neighbor_search",
    reference=reference.neighbor_distance_backward,
    fake=lambda grad, query, points, index: (
        query.new_empty(query.shape),
        points.new_empty(points.shape),
    ),
    per_cloud=True,
)
