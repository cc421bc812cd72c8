"""Finds the voxels under a convolution's window."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerzoo.ops._checks import as_count, check_indices, check_same_device
from layerzoo.ops._registry import define
from layerzoo.ops.neighbor_table import NeighborTable
from layerzoo.ops.voxelize import check_offsets, refuse_unless
from layerzoo.reference import voxels as reference

PerAxis = int | Sequence[int]


class Window(NamedTuple):
    """Output `o` reads `o * stride - padding + tap * dilation`, on each axis."""

    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]


def make_window(
    dimensions: int, kernel_size: PerAxis, stride: PerAxis, padding: PerAxis, dilation: PerAxis
) -> Window:
    return Window(
        _per_axis("kernel_size", kernel_size, dimensions, 1),
        _per_axis("stride", stride, dimensions, 1),
        _per_axis("padding", padding, dimensions, 0),
        _per_axis("dilation", dilation, dimensions, 1),
    )


def centred_window(dimensions: int, kernel_size: PerAxis, dilation: PerAxis) -> Window:
    sizes, strides, _, steps = make_window(dimensions, kernel_size, 1, 0, dilation)
    padding = tuple(size // 2 * step for size, step in zip(sizes, steps, strict=True))
    return Window(sizes, strides, padding, steps)


def _per_axis(name: str, value: PerAxis, dimensions: int, lowest: int) -> tuple[int, ...]:
    values = list(value) if isinstance(value, Sequence) else [value] * dimensions
    if len(values) != dimensions:
        raise ValueError(f"{name} must be one integer or {dimensions} of them, got {value!r}")
    return tuple(as_count(name, entry, lowest) for entry in values)


def voxel_neighbors(
    coords: Tensor,
    kernel_size: PerAxis = 3,
    *,
    offsets: Tensor | None = None,
    dilation: PerAxis = 1,
) -> NeighborTable:
    """The table of a submanifold convolution: for each voxel, the rows of those around it.

    Slots are ordered as `Conv3d` flattens its kernel, x slowest, so slot `k` is at
    `coords + dilation * (unravel(k) - kernel_size // 2)`. Among rows with equal coordinates the
    lowest is found. Coordinates are compared in full, so no two cells are ever taken for one.

    Args:
        coords: (V, D) integers, for D ≤ 4, anywhere in the range of int32.
        kernel_size: one size, or one for each axis.
        offsets: (B + 1,). Rows past the last offset have no neighbours, and are none.
        dilation: one step, or one for each axis.

    Returns:
        A table whose `index` is (V, K).
    """
    coords = checked_coords(coords, offsets)
    return own_table(coords, offsets, centred_window(coords.shape[1], kernel_size, dilation), False)


def checked_coords(coords: Tensor, offsets: Tensor | None) -> Tensor:
    """As int32."""
    check_indices("coords", coords, "V", "D")
    if not 1 <= coords.shape[1] <= 4:
        raise ValueError(f"coords must have 1 to 4 axes, got {coords.shape[1]}")
    check_offsets(offsets)
    check_same_device(coords=coords, offsets=offsets)
    if coords.dtype == torch.int32:
        return coords
    narrow = coords.int()
    refuse_unless((narrow == coords).all(), "coords must lie in the range of int32")
    return narrow


def own_table(
    coords: Tensor, offsets: Tensor | None, window: Window, distinct: bool
) -> NeighborTable:
    """Of a centred window. `distinct` promises that no two rows of a cloud share a cell."""
    rows = find_voxels(coords, coords, offsets, offsets, window)
    mirrored = distinct and all(size % 2 for size in window.kernel_size)
    return NeighborTable._of(rows, coords.shape[0], one_to_one=distinct, mirrored=mirrored)


def find_voxels(
    query: Tensor,
    coords: Tensor,
    query_offsets: Tensor | None,
    offsets: Tensor | None,
    window: Window,
    inverse: bool = False,
) -> Tensor:
    """(Q, K) int32 rows of `coords` that each query reads or, for the inverse, is read by."""
    numbers = [number for axes in window for number in axes]
    return _search(query, coords, query_offsets, offsets, numbers, inverse)


def _fake(query: Tensor, coords: Tensor, *rest: Any) -> Tensor:
    slots = 1
    for size in rest[2][: query.shape[1]]:
        slots *= size
    return query.new_empty(query.shape[0], slots)


_search = define(
    "voxel_neighbors(Tensor query, Tensor coords, Tensor? query_offsets, Tensor? offsets, "
    "int[] window, bool inverse) -> Tensor",
    library="voxel_neighbors",
    reference=reference.voxel_neighbors,
    fake=_fake,
)
