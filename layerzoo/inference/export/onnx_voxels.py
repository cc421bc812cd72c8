"""The voxel ops in a form that ONNX can hold: no shape depends on a value, and no value on a hash.

They have the arguments and results of the ops that they stand for.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layerzoo.errors import UserError
from layerzoo.inference.export.onnx_primitives import curve_codes, sum_over_slots
from layerzoo.reference.batch_norm_act import apply as apply_norm
from layerzoo.reference.serialize import CURVES, DEEPEST
from layerzoo.reference.voxels import CELL_LIMIT

_CELL_BITS = CELL_LIMIT.bit_length()
_CURVE_BITS = 16  # an axis, as `serialize` has it


def _clouds(rows: Tensor, offsets: Tensor | None) -> tuple[Tensor, int]:
    """Each row's cloud, and the number of clouds, which a row past the last gets."""
    places = torch.arange(rows.shape[0])
    if offsets is None:
        return torch.zeros_like(places), 1
    return torch.searchsorted(offsets.long(), places, right=True) - 1, offsets.shape[0] - 1


def _order_by(cloud: Tensor, code: Tensor) -> Tensor:
    order = code.sort(stable=True).indices
    return order[cloud[order].sort(stable=True).indices]


def _count_before(flags: Tensor) -> Tensor:
    return F.pad(flags.long().cumsum(0), (1, 0))


def voxelize(
    points: Tensor, size: Sequence[float], offsets: Tensor | None, levels: int
) -> tuple[Tensor, ...]:
    """ONNX can't raise, so a point outside the range of cells lies in no voxel."""
    count, dimensions = points.shape
    cells = torch.stack([(points[:, d] / edge).floor() for d, edge in enumerate(size)], dim=1)
    fits = ((cells >= -CELL_LIMIT) & (cells < CELL_LIMIT)).all(1)
    cells = F.pad(cells.where(fits[:, None], 0).long() + CELL_LIMIT, (3 - dimensions, 0))
    cloud, clouds = _clouds(points, offsets)
    cloud, code = cloud.where(fits, clouds), curve_codes(cells, _CELL_BITS, False)
    order = _order_by(cloud, code)
    cloud, code, fits = cloud[order], code[order], fits[order]
    cells = F.pad(cells[order][:, 3 - dimensions :], (0, 0, 0, 1))
    cloud_starts = torch.searchsorted(cloud, torch.arange(clouds + 1))

    # A member or a voxel is known by the place of its first point in `order`.
    places = torch.arange(count + 1)
    previous = (places[:-1] - 1).clamp(min=0)
    starts_cloud = (places[:-1] == 0) | (cloud != cloud[previous])
    members = torch.zeros_like(order).scatter(0, order, places[:-1].where(fits, count))
    members_before = _count_before(fits)
    found = []
    for level in range(levels):
        key = code // 8**level
        voxels_before = _count_before(fits & (starts_cloud | (key != key[previous])))
        voxels = torch.searchsorted(voxels_before, places, right=True) - 1
        index = voxels_before[(members + 1).clamp(max=count)].where(members < count, 0) - 1
        coords = cells[voxels[:-1]] // 2**level - CELL_LIMIT // 2**level
        found.append((coords.int(), index, members_before[voxels], voxels_before[cloud_starts]))
        members, members_before = voxels[:-1], voxels_before
    all_coords, indices, starts, summary = map(torch.stack, zip(*found, strict=True))
    return all_coords, indices, starts, order, F.pad(summary.flatten(), (0, 1))


def voxel_neighbors(
    query: Tensor,
    coords: Tensor,
    query_offsets: Tensor | None,
    offsets: Tensor | None,
    window: Sequence[int],
    inverse: bool,
) -> Tensor:
    """A binary search of the cells' numbers in their bounding box, which must fit into 63 bits."""
    dimensions = query.shape[1]
    query, coords = query.long(), F.pad(coords.long(), (0, 0, 0, 1))  # one more, so never none
    low = coords.amin(0)
    extent = coords.amax(0) - low + 1
    keys, clouds = _clouds(coords[:-1], offsets)
    wanted = _clouds(query, query_offsets)[0][:, None]
    exists = wanted < clouds
    for axis in range(dimensions):
        size, stride, padding, dilation = window[axis::dimensions]
        shifts = torch.arange(size) * dilation - padding
        own = query[:, axis, None]
        cell = (own - shifts) // stride if inverse else own * stride + shifts
        inside = (cell >= low[axis]) & (cell < low[axis] + extent[axis])
        if inverse:
            inside = inside & (cell * stride + shifts == own)
        keys = keys * extent[axis] + (coords[:-1, axis] - low[axis])
        wanted = (wanted[:, :, None] * extent[axis] + (cell - low[axis])[:, None]).flatten(1)
        exists = (exists[:, :, None] & inside[:, None]).flatten(1)
    keys, rows = keys.sort(stable=True)
    place = torch.searchsorted(keys, wanted)
    exists = exists & (F.pad(keys, (0, 1), value=-1)[place] == wanted)
    return F.pad(rows, (0, 1))[place].where(exists, -1).int()


def serialize(
    coords: Tensor, offsets: Tensor | None, depth: Tensor | None, curves: list[int]
) -> tuple[Tensor, Tensor]:
    cloud, clouds = _clouds(coords, offsets)
    coords, powers = coords.long(), 2 ** torch.arange(DEEPEST + 1)
    if depth is None:
        extent = cloud.new_zeros(clouds).scatter_reduce(0, cloud, coords.amax(1) + 1, "amax")
        depth = torch.searchsorted(powers, extent, right=True)
    depth = depth.long().clamp(0, DEEPEST)
    # A curve visits the halves of its cube in one order at any depth, so all get the same depth.
    cells = coords * 2**_CURVE_BITS // powers[depth][cloud, None]
    swapped = torch.stack([cells[:, 1], cells[:, 0], cells[:, 2]], dim=1)
    orders = []
    for name in (CURVES[curve] for curve in curves):
        turned = swapped if name.endswith("-trans") else cells
        orders.append(_order_by(cloud, curve_codes(turned, _CURVE_BITS, "hilbert" in name)))
    return torch.stack(orders).int(), depth.int()


def transpose_table(
    index: Tensor, sources: int, chains: bool, ascending: bool
) -> tuple[Tensor, Tensor]:
    if chains:
        raise UserError(
            "ONNX export has no form for a transposed convolution over cells that may repeat. "
            "Make its grid with VoxelGrid.of(voxelize(...)), or export a .pt2."
        )
    rows = torch.arange(index.shape[0], dtype=index.dtype)[:, None].expand_as(index)
    # A row in front takes the empty slots.
    reverse = index.new_full((sources + 1, index.shape[1]), -1).scatter(0, index.long() + 1, rows)
    return reverse[1:], index.new_zeros(0)


def convolve_neighbors(
    features: Tensor, weight: Tensor, bias: Tensor | None, index: Tensor, *rest: Any
) -> Tensor:
    _, reverse, _, _, _, mirrored, transposed, _ = rest
    if transposed:
        index, weight = (index, weight.flip(0)) if mirrored else (reverse, weight)
    out = sum_over_slots(features, weight, index)
    return out if bias is None else out + bias


def convolve_and_normalize(
    features: Tensor, weight: Tensor, bias: Tensor | None, index: Tensor, *rest: Any
) -> Tensor:
    _, _, mean, variance, gain, offset, epsilon, residual, slope, _ = rest
    out = sum_over_slots(features, weight, index)
    out = out if bias is None else out + bias
    return apply_norm(
        out, residual, None, gain, offset, None, mean, variance, epsilon, slope, False
    )


FORMS = {
    getattr(torch.ops.layerzoo, form.__name__).default: form
    for form in (
        voxelize,
        voxel_neighbors,
        serialize,
        transpose_table,
        convolve_neighbors,
        convolve_and_normalize,
    )
}
