"""The cells of a packed batch, counted from each cloud's corner."""

import math

import torch
from torch import Tensor

from layerzoo.ops._checks import wide_type
from layerzoo.ops._registry import define
from layerzoo.ops._transforms import is_transformed
from layerzoo.ops.segments import reduce_segments


def cells_from_zero(points: Tensor, size: float, offsets: Tensor) -> Tensor:
    """`floor(points / size)`, less the least of each cloud's finite points."""
    points = points.detach().to(wide_type(points.dtype))
    has_kernel = points.is_cuda and points.dtype == torch.float32
    is_traced = torch.compiler.is_compiling() or is_transformed()
    return (_cells if has_kernel and not is_traced else _composed)(points, size, offsets)


def in_cells(points: Tensor, size: float) -> Tensor:
    points = points.to(wide_type(points.dtype))
    # Given a Python number, a GPU multiplies by its inverse, and some points change their cell.
    return points / points.new_full((), size)


def _composed(points: Tensor, size: float, offsets: Tensor) -> Tensor:
    cells = in_cells(points, size).floor()
    finite = cells.where(cells.isfinite().all(1, keepdim=True), math.inf)
    rows = torch.arange(points.shape[0], device=points.device, dtype=offsets.dtype)
    cloud = torch.bucketize(rows, offsets[1:-1], right=True)
    return cells - reduce_segments(finite, offsets, "min").index_select(0, cloud)


_cells = define(
    "_cells_from_zero(Tensor points, float size, Tensor offsets) -> Tensor",
    library="cells_from_zero",
    reference=_composed,
    fake=lambda points, *_: points.new_empty(points.shape),
)
