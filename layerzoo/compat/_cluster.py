"""What torch_cluster's and PyG's functions do, and the operators that scripts and exports call."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from layerzoo import ops
from layerzoo.ops._checks import (
    as_count,
    check_choice,
    check_floats,
    check_indices,
    check_same_device,
    promote,
    wide_type,
)
from layerzoo.ops._search import MAX_SPATIAL_DIMENSIONS, widened
from layerzoo.ops.batch_vector import fake_edges, fake_samples, sample_by_ratio, search_edges
from layerzoo.ops.edge_list import cloud_offsets, edge_list
from layerzoo.reference import knn as reference

_FLOWS = ("source_to_target", "target_to_source")
_ANY_NUMBER = 2**62


def edges(
    x: Tensor,
    y: Tensor,
    batch_x: Tensor | None,
    batch_y: Tensor | None,
    batch_size: int | None,
    k: int,
    r: float | None,
    cosine: bool,
    skip_self: bool,
    flow: str,
) -> Tensor:
    """Each row of `y` with its k nearest rows of `x` or, given `r`, the k lowest within it."""
    check_choice("flow", flow, _FLOWS)
    k = as_count("k" if r is None else "max_num_neighbors", k)
    x, y = _checked_points(x, y, cosine)
    if k == 0 or x.numel() == 0 or y.numel() == 0:
        return x.new_empty(2, 0, dtype=torch.int64)
    _check_batch("batch_x", batch_x, x)
    if batch_y is not batch_x or y is not x:
        _check_batch("batch_y", batch_y, y)
    most_clouds = _ANY_NUMBER if batch_size is None else as_count("batch_size", batch_size, 1)
    neighbors_first = flow == "source_to_target"
    if x.shape[1] <= MAX_SPATIAL_DIMENSIONS and (batch_x is batch_y or not skip_self):
        search = math.inf if r is None else r, k, r is not None, bool(skip_self)
        return search_edges(*widened(x, y), batch_x, batch_y, most_clouds, *search, neighbors_first)

    offsets_x = None if batch_x is None else cloud_offsets("batch_x", batch_x)[0]
    offsets_y = offsets_x
    if batch_y is not batch_x:
        offsets_y = None if batch_y is None else cloud_offsets("batch_y", batch_y)[0]
    offsets_x, offsets_y = _aligned(x, y, offsets_x, offsets_y)
    as_count("batch_size", most_clouds, lowest=len(offsets_x) - 1)
    return _edges_by_offsets(x, y, offsets_x, offsets_y, k, r, skip_self, neighbors_first)


def edges_by_pointers(
    x: Tensor,
    y: Tensor,
    ptr_x: Tensor | None,
    ptr_y: Tensor | None,
    k: int,
    r: float | None = None,
    cosine: bool = False,
    skip_self: bool = False,
) -> Tensor:
    """`edges` for clouds that are given by their offsets."""
    k = as_count("k" if r is None else "max_num_neighbors", k)
    x, y = _checked_points(x, y, cosine)
    if k == 0 or x.numel() == 0 or y.numel() == 0:
        return x.new_empty(2, 0, dtype=torch.int64)
    return _edges_by_offsets(x, y, *_aligned(x, y, ptr_x, ptr_y), k, r, skip_self, False)


def nearest(x: Tensor, y: Tensor, batch_x: Tensor | None, batch_y: Tensor | None) -> Tensor:
    x, y = _checked_points(x, y, False)
    _check_batch("batch_x", batch_x, x)
    _check_batch("batch_y", batch_y, y)
    return only_neighbors(edges(y, x, batch_y, batch_x, None, 1, None, False, False, _FLOWS[1]), x)


def only_neighbors(found: Tensor, x: Tensor) -> Tensor:
    """The one neighbour of each row of `x`, from their edges."""
    if missing := len(x) - found.shape[1]:
        raise ValueError(
            f"{missing} rows of x have no nearest row of y: "
            "they are not finite, or y has no finite point in their cloud"
        )
    return found[1].clone()


def fake_row_numbers(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], dtype=torch.int64)


def samples(
    src: Tensor,
    batch: Tensor | None,
    batch_size: int | None,
    ptr: Tensor | Sequence[int] | None,
    ratio: Any,
    random_start: bool,
) -> Tensor:
    points = _rows("src", src)
    if points.dim() > 2 or points.dtype != wide_type(points.dtype):
        points = points.detach().flatten(1).to(wide_type(points.dtype))
    offsets = None if ptr is None else _checked_pointers(ptr, len(points))
    if offsets is None:
        _check_batch("batch", batch, points)
    clouds = -1 if batch_size is None else as_count("batch_size", batch_size)
    ratios = None
    if not isinstance(ratio, float):
        ratios = torch.as_tensor(ratio, dtype=torch.float64, device="cpu").flatten().contiguous()
    if not all(0 < share <= 1 for share in ([ratio] if ratios is None else ratios.tolist())):
        raise ValueError(f"ratio must be above 0 and at most 1, got {ratio}")
    seed = int(torch.randint(_ANY_NUMBER, (), device="cpu")) if random_start else -1
    share = ratio if ratios is None else 1.0
    return sample_by_ratio(points, batch, clouds, offsets, share, ratios, seed)


def _rows(name: str, points: Tensor) -> Tensor:
    check_floats(name, points)
    if points.dim() == 0:
        raise ValueError(f"{name} must have shape (N, D) or (N,), got ()")
    return points.unsqueeze(1) if points.dim() == 1 else points


def _checked_points(x: Tensor, y: Tensor, cosine: bool) -> tuple[Tensor, Tensor]:
    """(N, D) and (M, D) in one dtype, and still one tensor if they were."""
    is_same, x = y is x, _rows("x", x)
    y = x if is_same else _rows("y", y)
    if x.dim() != 2 or y.dim() != 2 or x.shape[1] != y.shape[1]:
        if x.numel() == 0 or y.numel() == 0:
            return x, y
        check_floats("x", x, "N", "D")
        check_floats("y", y, "M", x.shape[1])
    if x.dtype != y.dtype or x.device != y.device:
        check_same_device(x=x, y=y)
        x, y = promote(x, y)
    if cosine:
        x = _unit_rows(x)
        y = x if is_same else _unit_rows(y)
    return x, y


def _unit_rows(points: Tensor) -> Tensor:
    """Between unit vectors, Euclidean distance ranks as cosine distance does."""
    points = points.detach().to(wide_type(points.dtype))
    return points / torch.linalg.vector_norm(points, dim=-1, keepdim=True)


def _check_batch(name: str, batch: Tensor | None, points: Tensor) -> None:
    if batch is not None:
        check_indices(name, batch, points.shape[0])
        if batch.device != points.device:
            check_same_device(**{"the points": points, name: batch})


def _checked_pointers(ptr: Tensor | Sequence[int], count: int) -> Tensor:
    offsets = torch.as_tensor(ptr, device="cpu")
    check_indices("ptr", offsets, "B + 1")
    rows = offsets.tolist()
    if rows[:1] != [0] or rows[-1] != count or rows != sorted(rows):
        raise ValueError(f"ptr must rise from 0 to the {count} rows of src, got {offsets}")
    return offsets.long().contiguous()


def _aligned(
    x: Tensor, y: Tensor, of_x: Tensor | None, of_y: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Offsets of as many clouds on both sides, and still one tensor if they were."""
    length = max(2 if offsets is None else len(offsets) for offsets in (of_x, of_y))

    def extended(offsets: Tensor | None, points: Tensor) -> Tensor:
        if offsets is None:
            if length > 2:
                raise ValueError("batch_x and batch_y are both needed for more than one cloud")
            return torch.arange(0, len(points) + 1, len(points), device=points.device)
        spare = length - len(offsets)
        return torch.cat([offsets, offsets[-1:].expand(spare)]) if spare else offsets

    first = extended(of_x, x)
    return first, first if of_y is of_x and len(x) == len(y) else extended(of_y, y)


@torch.no_grad()
def _edges_by_offsets(
    x: Tensor,
    y: Tensor,
    of_x: Tensor,
    of_y: Tensor,
    k: int,
    r: float | None,
    skip_self: bool,
    neighbors_first: bool,
) -> Tensor:
    # knn skips by place in the cloud, which is the row only if both sides are cut alike.
    skip_now = skip_self and r is None and of_x is of_y
    slots = k + (skip_self and not skip_now)
    if r is None:
        index = ops.knn(y, x, slots, query_offsets=of_y, offsets=of_x, exclude_self=skip_now).index
    elif x.shape[1] <= MAX_SPATIAL_DIMENSIONS:
        index = ops.ball_query(y, x, r, slots, query_offsets=of_y, offsets=of_x).index
    else:
        index = reference.search_rows(*widened(y, x), of_y, of_x, r, slots, True, False)[0]
    if slots > k:
        is_edge = (index >= 0) & (index != torch.arange(len(y), device=y.device).unsqueeze(1))
        index = index.where(is_edge & (is_edge.cumsum(1) <= k), -1)
    return edge_list(index, None, of_x, neighbors_first)


def define_opaque(
    library: torch.library.Library,
    schema: str,
    kernel: Callable[..., Tensor],
    fake: Callable[..., Tensor],
    *tags: torch.Tag,
) -> None:
    """An operator that tracers record whole, since what `kernel` does depends on the data."""
    name = library.define(schema, tags=(torch.Tag.cudagraph_unsafe, *tags))
    library.impl(name, kernel, "CompositeExplicitAutograd")
    library.impl(name, torch.library.fallthrough_kernel, "Autograd")  # the results are indices
    torch.library.register_fake(f"{library.ns}::{name}", fake, lib=library)


_LIBRARY = torch.library.Library("layerzoo_compat", "FRAGMENT")
define_opaque(
    _LIBRARY,
    "edges(Tensor x, Tensor y, Tensor? batch_x, Tensor? batch_y, SymInt? batch_size, SymInt k, "
    "float? r, bool cosine, bool skip_self, str flow) -> Tensor",
    edges,
    fake_edges,
)
define_opaque(
    _LIBRARY,
    "nearest(Tensor x, Tensor y, Tensor? batch_x, Tensor? batch_y) -> Tensor",
    nearest,
    fake_row_numbers,
)
define_opaque(
    _LIBRARY,
    "samples(Tensor src, Tensor? batch, SymInt? batch_size, Tensor? ptr, Tensor ratio, "
    "bool random_start) -> Tensor",
    samples,
    fake_samples,
    torch.Tag.nondeterministic_seeded,
)
