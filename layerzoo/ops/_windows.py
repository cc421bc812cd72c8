"""What a window that moves over voxels reaches: the cells, a table to them, and pooled values."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from layerzoo.ops.neighbor_table import NeighborTable
from layerzoo.ops.reduce import reduce_neighbors
from layerzoo.ops.segments import reduce_by_index
from layerzoo.ops.voxel_neighbors import Window, find_voxels, make_window
from layerzoo.ops.voxelize import Voxels, voxelize
from layerzoo.reference.common import widen


def reached_cells(
    coords: Tensor,
    offsets: Tensor | None,
    window: Window,
    transposed: bool,
    extent: Sequence[int] | None = None,
) -> Voxels:
    """The outputs of a strided or transposed convolution that some input reaches.

    With an `extent`, only those from 0 up to it.
    """
    rows, dimensions = coords.shape
    axes = []
    for axis, (size, stride, padding, dilation) in enumerate(zip(*window, strict=True)):
        shifts = torch.arange(-padding, size * dilation - padding, dilation, device=coords.device)
        if transposed:
            cells = (coords[:, axis, None].long() * stride + shifts).double()
        else:
            cells = (coords[:, axis, None] - shifts).double() / stride
            cells = cells.where(cells == cells.floor(), math.nan)
        if extent is not None:
            cells = cells.where((cells >= 0) & (cells < extent[axis]), math.nan)
        if not transposed and stride > 1:  # most taps miss the stride, and NaN sorts last
            cells = cells.sort(1).values[:, : -(-size * math.gcd(stride, dilation) // stride)]
        shape = [cells.shape[1] if other == axis else 1 for other in range(dimensions)]
        axes.append(cells.float().reshape(rows, *shape))
    points = torch.stack(torch.broadcast_tensors(*axes), -1)
    each = math.prod(points.shape[1:-1])
    return voxelize(points.flatten(0, -2), 1.0, offsets=None if offsets is None else offsets * each)


def table_to(
    coords: Tensor,
    offsets: Tensor | None,
    outputs: Tensor,
    output_offsets: Tensor | None,
    window: Window,
    transposed: bool,
    distinct: bool,
) -> NeighborTable:
    """For each input and tap, the output that it feeds.

    Read from this side, inputs that share a cell are all summed, and an inverse convolution serves
    each. `distinct` promises that there are none.
    """
    rows = find_voxels(coords, outputs, offsets, output_offsets, window, inverse=not transposed)
    return NeighborTable._of(rows, outputs.shape[0], one_to_one=distinct)


def pool_windows(
    features: Tensor,
    coords: Tensor,
    offsets: Tensor | None,
    outputs: Tensor,
    output_offsets: Tensor | None,
    window: Window,
    reduce: str,
    distinct: bool,
) -> Tensor:
    """The max, sum or mean of the inputs under each output's window."""
    rows = find_voxels(outputs, coords, output_offsets, offsets, window)[None]
    if distinct:
        return reduce_neighbors(features[None], rows, reduce)[0]
    # A table finds only the lowest row of a cell, so the others join it first.
    one_cell = make_window(coords.shape[1], 1, 1, 0, 1)
    lowest = find_voxels(coords, coords, offsets, offsets, one_cell)[:, 0]

    def pool(values: Tensor, how: str) -> Tensor:
        merged = reduce_by_index(values, lowest, values.shape[0], how)
        return reduce_neighbors(merged[None], rows, how)[0]

    if reduce != "mean":
        return pool(features, reduce)
    sums = pool(F.pad(widen(features), (0, 1), value=1), "sum")
    return (sums[:, :-1] / sums[:, -1:].clamp(min=1)).to(features.dtype)
