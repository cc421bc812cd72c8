"""Stands in for `torch_cluster`: clouds stored end to end, and edge lists of global rows.

Results have as many columns as there are edges, so each function waits for the device.
`num_workers` is accepted, but torch's own thread count applies.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from layerzoo import ops
from layerzoo.compat._common import first_in_ball
from layerzoo.ops._checks import (
    as_count,
    as_radius,
    check_choice,
    check_floats,
    check_indices,
    check_same_device,
    wide_type,
)
from layerzoo.ops._search import MAX_SPATIAL_DIMENSIONS
from layerzoo.ops.edge_list import cloud_offsets, edge_list
from layerzoo.ops.farthest_point_sample import farthest_point_sample_packed
from layerzoo.ops.search_packed import search_packed

__all__ = ["fps", "knn", "knn_graph", "radius", "radius_graph"]

_FLOWS = ("source_to_target", "target_to_source")


class _Offsets(NamedTuple):
    """The first row of each cloud, and then the number of rows."""

    on_device: Tensor
    rows: list[int]

    def sizes(self) -> list[int]:
        return [end - start for start, end in pairwise(self.rows)]


def knn(
    x: Tensor,
    y: Tensor,
    k: int,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """(2, E): each row of `y` above its k nearest rows of `x`, nearest first."""
    return _edges(x, y, batch_x, batch_y, batch_size, k, cosine=cosine)


def knn_graph(
    x: Tensor,
    k: int,
    batch: Tensor | None = None,
    loop: bool = False,
    flow: str = "source_to_target",
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """(2, E): each point's k nearest, as [neighbour, centre] in the default flow."""
    return _edges(x, x, batch, batch, batch_size, k, cosine=cosine, skip_self=not loop, flow=flow)


def radius(
    x: Tensor,
    y: Tensor,
    r: float,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    max_num_neighbors: int = 32,
    num_workers: int = 1,
    batch_size: int | None = None,
    ignore_same_index: bool = False,
) -> Tensor:
    """(2, E): each row of `y` above the lowest rows of `x` that are closer than r."""
    slots, r = max_num_neighbors, as_radius(r)
    return _edges(x, y, batch_x, batch_y, batch_size, slots, r=r, skip_self=ignore_same_index)


def radius_graph(
    x: Tensor,
    r: float,
    batch: Tensor | None = None,
    loop: bool = False,
    max_num_neighbors: int = 32,
    flow: str = "source_to_target",
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """(2, E): the pairs closer than r, as [neighbour, centre] in the default flow."""
    slots, r = max_num_neighbors, as_radius(r)
    return _edges(x, x, batch, batch, batch_size, slots, r=r, skip_self=not loop, flow=flow)


def fps(
    src: Tensor,
    batch: Tensor | None = None,
    ratio: float | Tensor | None = None,
    random_start: bool = True,
    batch_size: int | None = None,
    ptr: Tensor | Sequence[int] | None = None,
) -> Tensor:
    """The rows of `ceil(ratio * n)` farthest-point samples of each cloud. `ratio` defaults to 0.5.

    `ptr` holds the first row of each cloud and then the number of rows; it overrides `batch`.
    """
    points = _rows("src", src).flatten(1)
    if ptr is not None:
        rows = _rows_from_ptr(points, ptr)
    else:
        rows = (
            [0, len(points)] if batch is None else _offsets("batch", batch, points, batch_size).rows
        )
    sizes = np.diff(rows)
    counts = _sample_counts(sizes, 0.5 if ratio is None else ratio, src.dtype)

    # One copy takes the whole plan to the device.
    plan = np.zeros((4, len(rows)), dtype=np.int64)
    plan[0], plan[1, 1:], plan[2, :-1] = rows, counts.cumsum(), counts
    if random_start:
        plan[3, 1:] = torch.randint(2**62, sizes.shape, device="cpu").numpy() % np.maximum(sizes, 1)
    total, longest = int(plan[1, -1]), int(sizes.max(initial=0))
    offsets, sample_offsets, repeats, starts = torch.from_numpy(plan).to(src.device).unbind()
    local = farthest_point_sample_packed(
        points,
        offsets,
        sample_offsets,
        total=total,
        max_length=longest,
        start=starts[1:] if random_start else 0,
    )
    return local.clamp_(min=0).add_(offsets.repeat_interleave(repeats, output_size=total))


def _sample_counts(sizes: np.ndarray, ratio: float | Tensor, dtype: torch.dtype) -> np.ndarray:
    """Rounded in the points' type, as torch_cluster does."""
    kind: Any = np.float64 if dtype == torch.float64 else np.float32
    share = np.array(ratio.tolist() if isinstance(ratio, Tensor) else ratio, dtype=kind).ravel()
    if len(share) not in (1, len(sizes)) or not all(0 < part <= 1 for part in share.tolist()):
        raise ValueError(
            f"ratio must be above 0 and at most 1, once or for each cloud; got {ratio}"
        )
    return np.minimum(np.ceil(sizes.astype(kind) * share).astype(np.int64), sizes)


def _rows(name: str, points: Tensor) -> Tensor:
    """(N, D) without a gradient, from (N,) too."""
    check_floats(name, points)
    if points.dim() == 0:
        raise ValueError(f"{name} must have shape (N, D) or (N,), got ()")
    return (points.unsqueeze(1) if points.dim() == 1 else points).detach()


def _rows_from_ptr(points: Tensor, ptr: Tensor | Sequence[int]) -> list[int]:
    offsets = torch.as_tensor(ptr, device="cpu")
    check_indices("ptr", offsets, "B + 1")
    rows = offsets.tolist()
    if rows[:1] != [0] or rows[-1] != len(points) or rows != sorted(rows):
        raise ValueError(f"ptr must rise from 0 to the {len(points)} rows of src, got {offsets}")
    return rows


def _offsets(
    name: str, batch: Tensor | None, points: Tensor, batch_size: int | None, clouds: int = 0
) -> _Offsets:
    """Of `batch_size` clouds if that is given, and else of at least `clouds`."""
    count = len(points)
    if batch is None:
        return _Offsets(torch.arange(0, count + 1, count, device=points.device), [0, count])
    check_indices(name, batch, count)
    check_same_device(**{"the points": points, name: batch})
    if batch_size is None:
        return _Offsets(*cloud_offsets(name, batch, clouds))
    offsets = _Offsets(*cloud_offsets(name, batch, as_count("batch_size", batch_size)))
    as_count("batch_size", batch_size, lowest=len(offsets.rows) - 1)
    return offsets


def _both_offsets(
    x: Tensor, y: Tensor, batch_x: Tensor | None, batch_y: Tensor | None, batch_size: int | None
) -> tuple[_Offsets, _Offsets]:
    """Of as many clouds in `x` as in `y`; one object if they share their batch vector."""
    of_x = _offsets("batch_x", batch_x, x, batch_size)
    if batch_x is batch_y and len(x) == len(y):
        return of_x, of_x
    of_y = _offsets("batch_y", batch_y, y, batch_size, len(of_x.rows) - 1)
    if len(of_y.rows) > len(of_x.rows):
        of_x = _offsets("batch_x", batch_x, x, batch_size, len(of_y.rows) - 1)
    if len(of_x.rows) != len(of_y.rows):
        raise ValueError("batch_x and batch_y are both needed for more than one cloud")
    return of_x, of_y


def _edges(
    x: Tensor,
    y: Tensor,
    batch_x: Tensor | None,
    batch_y: Tensor | None,
    batch_size: int | None,
    k: int,
    *,
    r: float | None = None,
    cosine: bool = False,
    skip_self: bool = False,
    flow: str = "target_to_source",
) -> Tensor:
    check_choice("flow", flow, _FLOWS)
    k = as_count("k" if r is None else "max_num_neighbors", k)
    points = _unit_rows(_rows("x", x)) if cosine else _rows("x", x)
    query = points if y is x else _unit_rows(_rows("y", y)) if cosine else _rows("y", y)
    if k == 0 or points.numel() == 0 or query.numel() == 0:
        return torch.empty(2, 0, dtype=torch.int64, device=x.device)
    check_floats("x", points, "N", "D")
    check_floats("y", query, "M", points.shape[1])
    offsets, query_offsets = _both_offsets(points, query, batch_x, batch_y, batch_size)

    # The searches skip by place in the cloud, which is the row only if both sides are cut alike,
    # and a ball in feature space can't skip at all.
    is_wide_ball = r is not None and points.shape[1] > MAX_SPATIAL_DIMENSIONS
    skip_now = skip_self and query_offsets is offsets and not is_wide_ball
    skip_later = skip_self and not skip_now
    index = _search(query, points, query_offsets, offsets, k + skip_later, r, skip_now)
    if skip_later:
        own = torch.arange(len(index), device=index.device)
        if batch_y is not None:
            own -= offsets.on_device[batch_y]
        is_edge = (index >= 0) & (index != own.unsqueeze(1))
        index = index.where(is_edge & (is_edge.cumsum(1) <= k), -1)
    return edge_list(index, batch_y, offsets.on_device, flow == "source_to_target")


def _unit_rows(points: Tensor) -> Tensor:
    """Between unit vectors, Euclidean distance ranks as cosine distance does."""
    points = points.to(wide_type(points.dtype))
    return points / torch.linalg.vector_norm(points, dim=-1, keepdim=True)


def _search(
    query: Tensor,
    points: Tensor,
    query_offsets: _Offsets,
    offsets: _Offsets,
    k: int,
    r: float | None,
    skip_self: bool,
) -> Tensor:
    """(M, k) indices local to each cloud: the nearest, or with a radius the lowest."""
    sizes = offsets.sizes()
    if points.shape[1] <= MAX_SPATIAL_DIMENSIONS:
        return search_packed(
            query,
            points,
            query_offsets.on_device,
            offsets.on_device,
            k,
            max_length=max(sizes),
            radius=math.inf if r is None else r,
            by_index=r is not None,
            exclude_self=skip_self,
        ).index

    # Feature space has no packed search: equal clouds go as one batch, and others one by one.
    query_sizes = query_offsets.sizes()
    count = len(sizes) if len(set(query_sizes)) == len(set(sizes)) == 1 else 1

    def batches(rows: Tensor, lengths: list[int]) -> Sequence[Tensor]:
        return rows.unflatten(0, (count, -1)).split(lengths[::count], dim=1)

    searched = batches(points, sizes)
    is_self_search = query is points and query_offsets is offsets
    queries = searched if is_self_search else batches(query, query_sizes)
    found = [
        ops.knn(part, cloud, k, exclude_self=skip_self).index
        if r is None
        else first_in_ball(part, cloud, r, k).index
        for part, cloud in zip(queries, searched, strict=True)
    ]
    return (found[0] if len(found) == 1 else torch.cat(found, dim=1)).flatten(0, 1)
