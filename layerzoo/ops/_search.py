"""What knn and ball_query share: their result, their checks and the gradient of their distances."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerzoo.ops._checks import check_floats, check_lengths, check_same_device, promote, wide_type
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
    """(B, M, k), int64, local to each cloud."""

    squared_distance: Tensor
    """(B, M, k), differentiable in both clouds."""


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


def checked_spatial_clouds(
    query: Tensor, points: Tensor, query_lengths: Tensor | None, lengths: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Both clouds as the searches in up to eight dimensions take them."""
    query, points = widened(*checked_clouds(query, points, query_lengths, lengths))
    if points.shape[2] > MAX_SPATIAL_DIMENSIONS:
        raise ValueError(
            f"points must have at most {MAX_SPATIAL_DIMENSIONS} coordinates, got {points.shape[2]}"
        )
    return query, points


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
    if is_recorded or is_transformed():
        distance = _neighbor_distance(*widened(query, points), index, distance)
    return Neighbors(index, distance)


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


# Copies distances that a search has measured, and ties them to both clouds.
_neighbor_distance = define(
    "neighbor_distance(Tensor query, Tensor points, Tensor index, Tensor squared_distance) "
    "-> Tensor",
    library="knn",
    reference=reference.neighbor_distance,
    fake=lambda query, points, index, squared_distance: torch.empty_like(squared_distance),
    backward=_backward,
    setup_context=_save,
    per_cloud=True,
)
_neighbor_distance_backward = define(
    "neighbor_distance_backward(Tensor grad, Tensor query, Tensor points, Tensor index) "
    "-> (Tensor, Tensor)",
    library="knn",
    reference=reference.neighbor_distance_backward,
    fake=lambda grad, query, points, index: (
        query.new_empty(query.shape),
        points.new_empty(points.shape),
    ),
    per_cloud=True,
)
