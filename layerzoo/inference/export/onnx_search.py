"""The searches and the sampling as ONNX loops, which keep memory linear in the points.

They round and break ties as the kernels do. In ONNX, TopK and ArgMax prefer the lowest index.

A loop that carries several values has an explicit body: from a `for`, onnxscript 0.7 may return
them in another order than it takes them.
"""

import math
from typing import Any

import numpy as np
import torch
from onnxscript import BOOL, DOUBLE, FLOAT, INT64, graph, script
from onnxscript import opset18 as op

import layerzoo.ops  # noqa: F401 (defines the ops below)
from layerzoo.errors import UserError

Floats: Any = FLOAT[...]  # of any rank
Integers: Any = INT64[...]
_INF = math.inf
_PAIRS_AT_ONCE = 1 << 21


@script()
def _squared_distances(query: Floats, axes: Floats) -> Floats:
    """(B, M, D) and (B, D, N) to (B, M, N), summed in axis order."""
    offset = op.Gather(query, [0], axis=2) - op.Gather(axes, [0], axis=1)
    total = offset * offset
    for axis in range(op.Squeeze(op.Shape(query, start=2) - 1)):
        chosen = op.Unsqueeze(axis + 1, [0])
        offset = op.Gather(query, chosen, axis=2) - op.Gather(axes, chosen, axis=1)
        total = total + offset * offset
    return total


@script()
def _by_product(query: Floats, axes: Floats) -> Floats:
    """The same for many dimensions. In float64, the cancellation does no harm."""
    rows = op.Cast(query, to=DOUBLE.dtype)
    columns = op.Cast(axes, to=DOUBLE.dtype)
    norms = op.ReduceSumSquare(rows, [2]) + op.ReduceSumSquare(columns, [1])
    product = op.MatMul(rows, columns)
    return op.Abs(op.Cast(norms - product - product, to=FLOAT.dtype))


@script()
def _search_rows(
    query: Floats,
    rows: Integers,
    axes: Floats,
    limit: Floats,
    k: Integers,
    by_index: BOOL,
    exclude_self: BOOL,
    is_wide: BOOL,
) -> tuple[Integers, Floats]:
    if is_wide:  # noqa: SIM108 (onnxscript has no conditional expression)
        distance = _by_product(query, axes)
    else:
        distance = _squared_distances(query, axes)
    inside = distance < limit
    if exclude_self:
        columns = op.Range(0, op.Squeeze(op.Shape(axes, start=2)), 1)
        inside = op.And(inside, op.Unsqueeze(rows, [1]) != columns)
    if by_index:  # noqa: SIM108
        rank = op.Cast(op.Not(inside), to=FLOAT.dtype)
    else:
        rank = op.Where(inside, distance, _INF)
    _, index = op.TopK(rank, k, largest=0)
    is_found = op.GatherElements(inside, index, axis=2)
    found = op.Where(is_found, op.GatherElements(distance, index, axis=2), _INF)
    return op.Where(is_found, index, -1), found


@script()
def _search(
    query: Floats,
    points: Floats,
    limit: Floats,
    k: Integers,
    by_index: BOOL,
    exclude_self: BOOL,
    is_wide: BOOL,
) -> tuple[Integers, Floats]:
    """The k points within a squared distance of `limit`, for a chunk of queries at a time."""
    clouds = op.Shape(query, end=1)
    queries = op.Shape(query, start=1, end=2)
    # k points at infinity fill the slots that stay empty.
    axes = op.Pad(op.Transpose(points, perm=[0, 2, 1]), op.Concat(k * 0, k, axis=0), _INF, [2])
    count = op.Shape(axes, start=2)
    all_rows = op.Range(0, op.Squeeze(queries), 1)
    chunk = _PAIRS_AT_ONCE / (clouds * count + 1) + 1
    empty = op.ConstantOfShape(op.Concat(clouds, k * 0, k, axis=0))

    @graph()
    def next_chunk(step: INT64, go_on: BOOL, indices: Integers, distances: Floats):
        rows = op.Slice(all_rows, step * chunk, step * chunk + chunk)
        some = op.Gather(query, rows, axis=1)
        index, found = _search_rows(some, rows, axes, limit, k, by_index, exclude_self, is_wide)
        more_indices = op.Concat(indices, index, axis=1)
        return op.Identity(go_on), more_indices, op.Concat(distances, found, axis=1)

    chunks = op.Squeeze((queries + chunk - 1) / chunk)
    no_indices = op.Cast(empty, to=INT64.dtype)
    all_indices, all_distances = op.Loop(chunks, None, no_indices, empty, body=next_chunk)
    return all_indices, all_distances


@script()
def _sample(points: Floats, count: Integers, start: Integers) -> Integers:
    """A point's rank is its distance to the nearest sample, and -1 if it can't be picked."""
    axes = op.Transpose(points, perm=[0, 2, 1])
    columns = op.Range(0, op.Squeeze(op.Shape(axes, start=2)), 1)
    is_valid = op.Not(op.IsNaN(op.ReduceSum(axes - axes, [1], keepdims=0)))
    axes = op.Where(op.Unsqueeze(is_valid, [1]), axes, 0.0)
    finite = op.Transpose(axes, perm=[0, 2, 1])

    @graph()
    def pick(step: INT64, go_on: BOOL, rank: Floats, nearest: Floats):
        chosen = op.ArgMax(rank, axis=1)
        sample = op.GatherND(finite, op.Unsqueeze(chosen, [2]), batch_dims=1)
        distance = op.Squeeze(_squared_distances(sample, axes), [1])
        nearer = op.Where(columns == chosen, -1.0, op.Min(nearest, distance))
        index = op.Where(op.GatherElements(rank, chosen, axis=1) >= 0.0, chosen, -1)
        return op.Identity(go_on), nearer, op.Identity(nearer), op.Squeeze(index, [1])

    first_rank = op.Where(is_valid, op.Cast(columns == start, to=FLOAT.dtype), -1.0)
    far = op.Where(is_valid, op.Constant(value_float=_INF), -1.0)
    _rank, _nearest, samples = op.Loop(count, None, first_rank, far, body=pick)
    return op.Transpose(samples, perm=[1, 0])


def constant(value: Any, dtype: Any) -> Any:
    return op.Cast(op.Constant(value_float=float(value)), to=dtype.dtype)


def _number(value: Any) -> Any:
    """A size, which may be one that only a run knows."""
    return op.Constant(value_int=value) if isinstance(value, int) else op.Squeeze(value)


def _without_padding(points: Any, lengths: Any) -> Any:
    if points.dtype != FLOAT.dtype:
        raise UserError(f"In ONNX, layerzoo's searches take float32 points, not {points.dtype}.")
    if lengths is None:
        return points
    rows = op.Range(0, op.Squeeze(op.Shape(points, start=1, end=2)), 1)
    counts = op.Less(op.Unsqueeze(rows, [1]), op.Unsqueeze(op.CastLike(lengths, rows), [1, 2]))
    return op.Where(counts, points, constant(math.nan, Floats))


def _find(
    clouds: tuple[Any, Any], lengths: tuple[Any, Any], radius: float, k: Any, *switches: bool
) -> Any:
    return _search(
        *map(_without_padding, clouds, lengths),
        constant(np.float32(radius) ** 2, FLOAT),
        op.Unsqueeze(_number(k), [0]),
        *(constant(switch, BOOL) for switch in switches),
    )


def _knn(
    query: Any,
    points: Any,
    k: Any,
    query_lengths: Any,
    lengths: Any,
    exclude_self: bool,
    method: str = "auto",
) -> Any:
    is_wide = method == "product"
    return _find((query, points), (query_lengths, lengths), _INF, k, False, exclude_self, is_wide)


def _feature_knn(
    query: Any, points: Any, k: Any, query_lengths: Any, lengths: Any, exclude_self: bool
) -> Any:
    return _knn(query, points, k, query_lengths, lengths, exclude_self, "product")


def _ball_query(
    query: Any,
    points: Any,
    radius: float,
    k: Any,
    by_index: bool,
    query_lengths: Any,
    lengths: Any,
    method: str = "auto",
) -> Any:
    return _find((query, points), (query_lengths, lengths), radius, k, by_index, False, False)


def _farthest_point_sample(points: Any, count: Any, start: Any, starts: Any, lengths: Any) -> Any:
    first = _number(start) if starts is None else op.Unsqueeze(op.Cast(starts, to=INT64.dtype), [1])
    return _sample(_without_padding(points, lengths), _number(count), first)


HELPERS = (_squared_distances, _by_product, _search_rows)
TRANSLATIONS: dict[Any, Any] = {
    torch.ops.layerzoo.knn.default: _knn,
    torch.ops.layerzoo.feature_knn.default: _feature_knn,
    torch.ops.layerzoo.ball_query.default: _ball_query,
    torch.ops.layerzoo.farthest_point_sample.default: _farthest_point_sample,
}
