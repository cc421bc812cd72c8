"""Voxels and their tables, by sorting."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

CELL_LIMIT = 1 << 20


def _cloud_of(rows: int, offsets: Tensor | None, like: Tensor) -> Tensor:
    places = torch.arange(rows, device=like.device)
    if offsets is None:
        return torch.zeros_like(places)
    if offsets[0] != 0 or offsets[-1] > rows or (offsets.diff() < 0).any():
        raise ValueError(f"expected offsets that rise from 0 to {rows}, got {offsets.tolist()}")
    return torch.searchsorted(offsets[1:].long(), places, right=True)


def _z_order(cells: Tensor) -> Tensor:
    code = cells.new_zeros(cells.shape[0])
    for bit in reversed(range(21)):
        for axis in (cells + CELL_LIMIT).unbind(1):
            code = code << 1 | axis >> bit & 1
    return code


def voxelize(
    points: Tensor, size: Sequence[float], offsets: Tensor | None, levels: int, narrow: bool = False
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """As csrc/voxelize/voxelize.h lays the results out."""
    count, clouds = points.shape[0], 1 if offsets is None else offsets.shape[0] - 1
    cloud = _cloud_of(count, offsets, points)
    if offsets is not None and offsets[-1] != count:
        raise ValueError(f"expected offsets that rise from 0 to {count}, got {offsets.tolist()}")
    cells = (points / points.new_tensor(size)).floor()
    fits = ((cells >= -CELL_LIMIT) & (cells < CELL_LIMIT)).all(1)
    faulty = (points.isfinite().all(1) & ~fits).nonzero()[:, 0]
    members = fits.nonzero()[:, 0]
    members = members[_z_order(cells[members].long()).argsort(stable=True)]
    members = members[cloud[members].argsort(stable=True)]
    order = torch.cat([members, (~fits).nonzero()[:, 0]])

    coords = order.new_zeros(levels, *points.shape, dtype=torch.int32)
    index = order.new_full((levels, count), -1)
    starts = order.new_zeros(levels, count + 1)
    summary = []
    cloud, cells = cloud[members], cells[members].long()
    for level in range(levels):
        keys = torch.cat([cloud[:, None], cells], 1)
        is_first = torch.ones_like(cloud, dtype=torch.bool)
        is_first[1:] = (keys[1:] != keys[:-1]).any(1)
        index[level, members] = is_first.cumsum(0) - 1
        cloud, cells = cloud[is_first], cells[is_first]
        coords[level, : len(cells)] = cells
        starts[level, : len(cells)] = is_first.nonzero()[:, 0]
        starts[level, len(cells)] = len(members)
        summary.append(torch.searchsorted(cloud, torch.arange(clouds + 1, device=cloud.device)))
        members, cells = torch.arange(len(cells), device=cells.device), cells >> 1
    summary.append(faulty[-1:] + 1 if len(faulty) else order.new_zeros(1))
    return coords, index, starts, order, torch.cat(summary)


def voxel_neighbors(
    query: Tensor,
    coords: Tensor,
    query_offsets: Tensor | None,
    offsets: Tensor | None,
    window: Sequence[int],
    inverse: bool,
) -> Tensor:
    """`window` holds D kernel sizes, then as many strides, paddings and dilations."""
    kernel, stride, padding, dilation = torch.tensor(window, device=query.device).view(4, -1)
    taps = kernel.new_tensor(list(itertools.product(*map(range, kernel.tolist()))))
    shifts = taps * dilation - padding
    if inverse:
        wanted = query[:, None] - shifts
        exists = (wanted % stride == 0).all(2)
        wanted = wanted // stride
    else:
        wanted = query[:, None] * stride + shifts
        exists = torch.ones_like(wanted[..., 0], dtype=torch.bool)
    query_cloud = _cloud_of(len(query), query_offsets, query)
    if offsets is not None:
        exists &= query_cloud[:, None] < len(offsets) - 1

    # Equal keys get equal numbers, an axis at a time.
    numbers = torch.cat(
        [_cloud_of(len(coords), offsets, coords), query_cloud.repeat_interleave(len(taps))]
    )
    for axis in torch.cat([coords, wanted.flatten(0, 1)]).unbind(1):
        ranks = axis.unique(return_inverse=True)[1]
        numbers = (numbers * len(numbers) + ranks).unique(return_inverse=True)[1]
    rows = torch.arange(len(coords), device=coords.device)
    lowest = torch.full_like(numbers, -1)
    lowest.scatter_reduce_(0, numbers[: len(coords)], rows, "amin", include_self=False)
    return lowest[numbers[len(coords) :]].view(exists.shape).where(exists, -1).int()
