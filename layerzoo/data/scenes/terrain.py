"""Height above the ground, estimated without labels."""

from itertools import product

import numpy as np

from layerzoo.data.scenes.grid import Plan, run_starts

# Cells of 1/64, 1/32, ... 1/2 of a crop: from a tuft of grass to a building.
HEIGHT_SCALES = 6
# Work goes in blocks of this many cells or points, which bounds the temporary arrays.
_BLOCK = 2**16


def ground_heights(z: np.ndarray, plan: Plan, unit: float, out: np.ndarray) -> None:
    """Write each point's height above the ground at each scale into `out`, (N, HEIGHT_SCALES).

    At one scale the ground is the morphological opening of the cells' lowest points, which
    follows slopes and passes under whatever is narrower than three cells. Heights are linear
    up to about `unit` and logarithmic beyond, so a kerb and a tower are both resolved.
    """
    starts = np.flatnonzero(run_starts(plan.keys))
    lowest = np.minimum.reduceat(z, starts)
    # A spare column keeps a row's last cell from touching the next row's first.
    stride = plan.columns + 1
    keys = plan.keys[starts]
    keys += keys // plan.columns
    cell_of_point = np.repeat(
        np.arange(len(keys), dtype=np.min_scalar_type(len(keys))), np.diff(starts, append=len(z))
    )
    del starts
    for scale in range(HEIGHT_SCALES):
        ground = -_lowest_around(keys, stride, -_lowest_around(keys, stride, lowest))
        for block in _blocks(len(z)):
            height = (z[block] - ground[cell_of_point[block]]) / unit
            out[block, scale] = np.arcsinh(height.astype(np.float32))
        del ground
        keys, lowest = _coarsen(keys, stride, lowest, cell_of_point)


def _blocks(count: int) -> list[slice]:
    return [slice(start, start + _BLOCK) for start in range(0, count, _BLOCK)]


def _lowest_around(keys: np.ndarray, stride: int, values: np.ndarray) -> np.ndarray:
    """The minimum over each cell's occupied 3 × 3 neighbourhood."""
    result = values.copy()
    for block, row in product(_blocks(len(keys)), (-1, 0, 1)):
        middle, lowest = keys[block] + row * stride, result[block]
        first = np.searchsorted(keys, middle - 1)
        for step in range(3):
            other = np.minimum(first + step, len(keys) - 1)
            around = np.where(abs(keys[other] - middle) <= 1, values[other], np.inf)
            np.minimum(lowest, around, out=lowest)
    return result


def _coarsen(
    keys: np.ndarray, stride: int, lowest: np.ndarray, cell_of_point: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The keys and lowest points of cells twice as wide. Updates `cell_of_point`."""
    parents = keys // stride // 2 * stride + keys % stride // 2
    keys = np.sort(parents)
    keys = keys[run_starts(keys)]
    parents = np.searchsorted(keys, parents)
    coarser = np.full(len(keys), np.inf)
    np.minimum.at(coarser, parents, lowest)
    for block in _blocks(len(cell_of_point)):
        cell_of_point[block] = parents[cell_of_point[block]]
    return keys, coarser
