"""Height above the ground, estimated without labels.

At one scale the ground is the morphological opening of the cells' lowest points, which follows
slopes and passes under whatever is narrower than three cells.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from layerzoo.data.scenes.grid import BLOCK_BITS, CROP_CELLS, ROW, pack, run_offsets, unpack
from layerzoo.ops import ball_query, reduce_neighbors, reduce_segments

# Cells of 1/64, 1/32, ... 1/2 of a crop: from a tuft of grass to a building. The last are blocks.
HEIGHT_SCALES = BLOCK_BITS + 1
# In crops. Heights are linear up to about 10 cm in a crop of 20 m and logarithmic beyond, so that
# a kerb and a tower are both resolved.
HEIGHT_UNIT = 1 / 200
_LOWEST_WALL = 1 / 8
# In blocks: how far from its walls a roof is recognised.
_WIDEST_ROOF = 32
# A point counts as ground if its height is low at each of these scales: under a quarter of that
# scale's cell plus a quarter of the finest. Scale 4 is left out: with the reach below, it would
# look past a tile's margin.
_GROUND_SCALES = [0, 1, 2, 3, 5]
_GROUND_REACH = 1 / 4  # in crops
_GROUND_NEIGHBORS = 8
_POINTS_AT_ONCE = 2**20


def ground_heights(
    z: Tensor, keys: Tensor, blocks: Tensor, ground_of_block: Tensor, crop_size: float
) -> Tensor:
    """Each point's height at each scale, (N, HEIGHT_SCALES), given the sorted keys of their cells.

    The coarsest scale is the whole scan's: `ground_of_block` for the sorted keys `blocks`.
    """
    heights = torch.empty(HEIGHT_SCALES, len(z), dtype=torch.float32, device=z.device)
    keys, cell_of_point, offsets = run_offsets(keys)
    lowest = reduce_segments(z, offsets, "min")
    for scale in range(HEIGHT_SCALES):
        if scale:
            keys, parent, lowest = lowest_by_key(pack(unpack(keys) >> 1), lowest)
            cell_of_point = parent.index_select(0, cell_of_point)
        if scale < BLOCK_BITS:
            ground = _filtered(lowest, _neighborhoods(keys), "min", "max")
        else:
            ground = ground_of_block[torch.searchsorted(blocks, keys)]
        heights[scale] = z - ground.index_select(0, cell_of_point)
    return heights.div_(crop_size * HEIGHT_UNIT).asinh_().T


def stepped_heights(
    points: Tensor, heights: Tensor, steps: Sequence[float], crop_size: float
) -> Tensor:
    """How far each point has climbed from each of `steps` to the next, from 0 to 1, (N, S - 1).

    Its height is that above the nearest other points on the ground, which `heights` pick out.
    """
    cell = crop_size / CROP_CELLS
    heights = heights[:, _GROUND_SCALES].sinh_().mul_(crop_size * HEIGHT_UNIT)
    limits = heights.new_tensor([(1 + 2**scale) * cell / 4 for scale in _GROUND_SCALES])
    ground = points[(heights < limits).all(dim=1)]
    plan, reach = ground[None, :, :2].contiguous(), crop_size * _GROUND_REACH
    fitted = []
    for start in range(0, len(points), _POINTS_AT_ONCE):
        rows = slice(start, start + _POINTS_AT_ONCE)
        part, coarsest = points[rows], heights[rows, -1]
        index, squared = ball_query(
            part[None, :, :2], plan, reach, _GROUND_NEIGHBORS + 1, select="nearest"
        )
        weights = torch.where(squared > 0, 1 / (squared.sqrt() + 0.4 * cell), 0)
        total = weights.sum(dim=2).flatten()
        level = reduce_neighbors(ground[None, :, 2:], index, "sum", weights=weights).flatten()
        fitted.append(torch.where(total > 0, part[:, 2] - level / total, coarsest).float())
    edges = heights.new_tensor(steps)
    return (torch.cat(fitted)[:, None] - edges[:-1]).div_(edges.diff()).clamp_(0, 1)


def lowest_by_key(keys: Tensor, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The distinct keys, each row's place among them, and the lowest `z` of each."""
    ordered, order = keys.sort(stable=True)
    keys, place, offsets = run_offsets(ordered)
    place = torch.empty_like(place).index_copy_(0, order, place)
    return keys, place, reduce_segments(z[order], offsets, "min")


def block_ground(blocks: Tensor, lowest: Tensor, crop_size: float, wide_roofs: bool) -> Tensor:
    """The ground in each block, from the lowest point of each.

    With `wide_roofs` it also passes under what is wider than three blocks, if that ends in a wall
    downwards on at least three sides. Hills have no walls, however steep they are.
    """
    around = _neighborhoods(blocks)
    if wide_roofs:
        # Pits are filled first, or a low echo would look like the foot of a wall.
        level, least = _filtered(lowest, around, "max", "min"), crop_size * _LOWEST_WALL
        turned, order = pack(unpack(blocks).flip(-1)).sort()
        along_columns = _drops(turned, level[order], least)[:, order.argsort()]
        drop = torch.cat([_drops(blocks, level, least), along_columns]).sort(dim=0).values[1]
        lowest = lowest.minimum(level - drop)
    return _filtered(lowest, around, "min", "max")


def _drops(keys: Tensor, level: Tensor, least: float) -> Tensor:
    """How far the nearest wall falls, before and after each cell in its row, (2, cells)."""
    step = torch.where(keys.diff() == 1, level.diff(), 0)
    beside = pad(step, (1, 1))
    slope = torch.maximum(beside[:-2] * step.sign(), beside[2:] * step.sign()).clamp(min=0)
    walls = (step.abs() - slope > least).nonzero()[:, 0]
    rise, place = pad(step[walls], (1, 1)), pad(keys[walls], (1, 1))
    passed = torch.searchsorted(walls, torch.arange(len(keys), device=keys.device))
    before = rise[passed] * (keys - place[passed] <= _WIDEST_ROOF)
    after = -rise[passed + 1] * (place[passed + 1] - keys < _WIDEST_ROOF)
    return torch.stack([before, after]).clamp(min=0)


def _neighborhoods(keys: Tensor) -> Tensor:
    """The occupied cells among the 3 × 3 around each of these sorted ones, and -1 for the rest."""
    table = torch.empty(len(keys), 3, 3, dtype=torch.int32, device=keys.device)
    steps = torch.arange(3, dtype=torch.int32, device=keys.device)
    beyond = torch.cat([keys, keys.new_full((3,), torch.iinfo(torch.int64).max)])
    for row in range(3):
        middle = keys + (row - 1) * ROW
        first = torch.searchsorted(keys, middle - 1, out_int32=True)
        found = beyond.unfold(0, 3, 1).index_select(0, first) <= (middle + 1)[:, None]
        table[:, row] = torch.where(found, first[:, None] + steps, -1)
    return table.flatten(1).long()


def _filtered(values: Tensor, neighborhoods: Tensor, *reductions: str) -> Tensor:
    values = values[None, :, None]
    for reduce in reductions:
        values = reduce_neighbors(values, neighborhoods[None], reduce)
    return values[0, :, 0]
