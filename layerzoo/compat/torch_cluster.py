"""Stands in for `torch_cluster`: clouds stored end to end, and edge lists of global rows.

Results have as many columns as there are edges, so each function waits for the device.
`num_workers` is accepted, but torch's own thread count applies.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from layerzoo import ops
from layerzoo.compat._common import first_in_ball
from layerzoo.ops._checks import (
    as_count,
    check_choice,
    check_floats,
    check_indices,
    check_same_device,
    wide_type,
)
from layerzoo.ops._search import MAX_SPATIAL_DIMENSIONS
from layerzoo.ops.farthest_point_sample import farthest_point_sample_packed
from layerzoo.ops.search_packed import search_packed

__all__ = ["fps", "knn", "knn_graph", "radius", "radius_graph"]

_FLOWS = ("source_to_target", "target_to_source")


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
    slots = max_num_neighbors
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
    slots = max_num_neighbors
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
    sizes = _sizes_from_batch(src, batch, batch_size) if ptr is None else _sizes_from_ptr(src, ptr)
    dtype = wide_type(src.dtype)
    share = torch.as_tensor(0.5 if ratio is None else ratio, dtype=dtype, device="cpu").flatten()
    if len(share) not in (1, len(sizes)) or not all(0 < part <= 1 for part in share.tolist()):
        raise ValueError(
            f"ratio must be above 0 and at most 1, once or for each cloud; got {ratio}"
        )
    counts = (sizes.to(dtype) * share).ceil().long().minimum(sizes)
    starts = torch.randint(2**62, sizes.shape) % sizes.clamp(min=1) if random_start else sizes * 0

    # One copy takes the whole plan to the device.
    plan = torch.zeros(3, len(sizes) + 1, dtype=torch.int64)
    plan[:, 1:] = torch.stack([sizes.cumsum(0), counts.cumsum(0), starts])
    total, longest = int(plan[1, -1]), max(sizes.tolist(), default=0)
    offsets, sample_offsets, starts = plan.to(src.device)
    local = farthest_point_sample_packed(
        points, offsets, sample_offsets, total=total, max_length=longest, start=starts[1:]
    )
    first_rows = offsets[:-1].repeat_interleave(sample_offsets.diff(), output_size=total)
    return local.clamp_(min=0).add_(first_rows)


def _rows(name: str, points: Tensor) -> Tensor:
    """(N, D) without a gradient, from (N,) too."""
    check_floats(name, points)
    return (points.unsqueeze(1) if points.dim() == 1 else points).detach()


def _sizes_from_batch(points: Tensor, batch: Tensor | None, batch_size: int | None) -> Tensor:
    if batch is None:
        return torch.tensor([len(points)])
    _check_batch("batch", batch, points)
    clouds, counts = torch.stack(batch.unique_consecutive(return_counts=True)).cpu()
    sizes = counts.new_zeros(_count_clouds("batch", clouds.tolist(), batch_size))
    return sizes.index_put_((clouds,), counts)


def _sizes_from_ptr(points: Tensor, ptr: Tensor | Sequence[int]) -> Tensor:
    offsets = torch.as_tensor(ptr, device="cpu")
    check_indices("ptr", offsets, "B + 1")
    rows = offsets.tolist()
    if rows[:1] != [0] or rows[-1] != len(points) or rows != sorted(rows):
        raise ValueError(f"ptr must rise from 0 to the {len(points)} rows of src, got {offsets}")
    return offsets.diff().long()


def _check_batch(name: str, batch: Tensor, points: Tensor) -> None:
    check_indices(name, batch, len(points))
    check_same_device(**{"the points": points, name: batch})


def _count_clouds(name: str, runs: list[int], batch_size: int | None) -> int:
    """Checks the cloud numbers of a batch vector's runs."""
    if runs != sorted(runs) or (runs and runs[0] < 0):
        raise ValueError(f"{name} must be sorted and not negative; sort the points by cloud")
    needed = runs[-1] + 1 if runs else 0
    return needed if batch_size is None else as_count("batch_size", batch_size, lowest=needed)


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
    query_offsets, offsets = _offsets(points, query, batch_x, batch_y, batch_size)

    # The searches skip by place in the cloud, which is the row only if both sides are cut alike,
    # and a ball in feature space can't skip at all.
    is_wide_ball = r is not None and points.shape[1] > MAX_SPATIAL_DIMENSIONS
    skip_now = skip_self and query_offsets is offsets and not is_wide_ball
    skip_later = skip_self and not skip_now
    index = _search(query, points, query_offsets, offsets, k + skip_later, r, skip_now)
    is_edge = index >= 0
    if batch_y is not None:
        index += offsets[batch_y].unsqueeze(1)
    if skip_later:
        is_edge &= index != torch.arange(len(index), device=index.device).unsqueeze(1)
        is_edge &= is_edge.cumsum(1) <= k

    slots = is_edge.view(-1).nonzero().view(-1)
    edges = slots.new_empty(2, len(slots))
    centres, neighbors = edges.unbind()[:: -1 if flow == "source_to_target" else 1]
    torch.div(slots, index.shape[1], rounding_mode="trunc", out=centres)
    torch.index_select(index.view(-1), 0, slots, out=neighbors)
    return edges


def _unit_rows(points: Tensor) -> Tensor:
    """Between unit vectors, Euclidean distance ranks as cosine distance does."""
    points = points.to(wide_type(points.dtype))
    return points / torch.linalg.vector_norm(points, dim=-1, keepdim=True)


def _offsets(
    x: Tensor, y: Tensor, batch_x: Tensor | None, batch_y: Tensor | None, batch_size: int | None
) -> tuple[Tensor, Tensor]:
    """Where the clouds start in `y` and in `x`; one tensor if they share their batch vector."""
    is_shared = batch_x is batch_y and len(x) == len(y)
    sides = [("batch_x", batch_x, x)] + [("batch_y", batch_y, y)] * (not is_shared)
    clouds = 1
    for name, batch, points in sides:
        if batch is not None:
            _check_batch(name, batch, points)
            clouds = max(
                clouds, _count_clouds(name, batch.unique_consecutive().tolist(), batch_size)
            )
    if clouds > 1 and (batch_x is None or batch_y is None):
        raise ValueError("batch_x and batch_y are both needed for more than one cloud")
    numbers = torch.arange(clouds + 1, device=x.device)
    offsets = [
        numbers * len(points) if batch is None else torch.searchsorted(batch.contiguous(), numbers)
        for _, batch, points in sides
    ]
    return offsets[-1], offsets[0]


def _search(
    query: Tensor,
    points: Tensor,
    query_offsets: Tensor,
    offsets: Tensor,
    k: int,
    r: float | None,
    skip_self: bool,
) -> Tensor:
    """(M, k) indices local to each cloud: the nearest, or with a radius the lowest."""
    if points.shape[1] <= MAX_SPATIAL_DIMENSIONS:
        clouds = query, points, query_offsets, offsets
        if r is None:
            return search_packed(*clouds, k, exclude_self=skip_self).index
        return search_packed(*clouds, k, radius=r, by_index=True, exclude_self=skip_self).index

    # Feature space has no packed search: equal clouds go as one batch, and others one by one.
    query_sizes, sizes = torch.stack([query_offsets, offsets]).diff().tolist()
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
