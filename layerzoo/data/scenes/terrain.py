"""Height above the ground, estimated without labels."""

import numpy as np

from layerzoo.data.scenes.grid import Plan, run_starts

# Cells of 1/64, 1/32, ... 1/2 of a crop: from a tuft of grass to a building.
HEIGHT_SCALES = 6


def ground_heights(z: np.ndarray, plan: Plan, unit: float, out: np.ndarray) -> None:
    """Write each point's height above the ground at each scale into `out`, (N, HEIGHT_SCALES).

    At one scale the ground is the morphological opening of the cells' lowest points, which
    follows slopes and passes under whatever is narrower than three cells. Heights are linear
    up to about `unit` and logarithmic beyond, so a kerb and a tower are both resolved.
    """
    starts = run_starts(plan.keys)
    cell_of_point = np.cumsum(starts) - 1
    lowest = np.minimum.reduceat(z, np.flatnonzero(starts))
    # The spare column keeps a row's last cell from touching the next row's first.
    stride = plan.columns + 1
    row, column = np.divmod(plan.keys[starts], plan.columns)
    keys = row * stride + column
    for scale in range(HEIGHT_SCALES):
        eroded = _lowest_around(keys, stride, lowest)
        ground = -_lowest_around(keys, stride, -eroded)
        out[:, scale] = np.arcsinh(((z - ground[cell_of_point]) / unit).astype(np.float32))

        row, column = np.divmod(keys, stride)
        keys, parent = np.unique(row // 2 * stride + column // 2, return_inverse=True)
        coarser = np.full(len(keys), np.inf)
        np.minimum.at(coarser, parent, lowest)
        lowest, cell_of_point = coarser, parent[cell_of_point]


def _lowest_around(keys: np.ndarray, stride: int, values: np.ndarray) -> np.ndarray:
    """The minimum over each cell's occupied 3 × 3 neighbourhood."""
    result = values.copy()
    for middle in (keys - stride, keys, keys + stride):
        first = np.searchsorted(keys, middle - 1)
        for step in range(3):
            other = np.minimum(first + step, len(keys) - 1)
            np.minimum(result, values[other], out=result, where=abs(keys[other] - middle) <= 1)
    return result
