"""Sparse grids over a scene. Only occupied cells take memory, so stray points do no harm."""

import numpy as np

from layerzoo.errors import UserError

# A crop is a square of this many cells a side, seen from above.
CROP_CELLS = 64


def cell_numbers(coordinate: np.ndarray, size: float) -> np.ndarray:
    """The cell of each value along one axis, counted from the lowest."""
    low, high = float(coordinate.min()), float(coordinate.max())
    if (high - low) / size >= 2**31:
        raise UserError(
            f"its coordinates run from {low:g} to {high:g}, too far for cells of {size:g}; "
            "remove stray points, or check that voxel_size and crop_size are in the file's units"
        )
    return ((coordinate - low) / size).astype(np.int64)


def run_starts(sorted_keys: np.ndarray) -> np.ndarray:
    """True where a new value begins."""
    return np.concatenate([[True], sorted_keys[1:] != sorted_keys[:-1]])


def thin(points: np.ndarray, voxel_size: float) -> tuple[np.ndarray, np.ndarray]:
    """Keep the first point of each voxel: the rows kept, and each point's place among them."""
    keys = cell_numbers(points[:, 0], voxel_size)
    for axis in (1, 2):
        cells = cell_numbers(points[:, axis], voxel_size)
        count = int(cells.max()) + 1
        if (int(keys.max()) + 1) * count >= 2**63:
            keys = np.unique(keys, return_inverse=True)[1]
        keys = keys * count + cells
    order = np.argsort(keys)
    starts = run_starts(keys[order])
    place = np.empty_like(order)
    place[order] = np.cumsum(starts) - 1
    return np.minimum.reduceat(order, np.flatnonzero(starts)), place


class Plan:
    """Finds the points of a square, given that they are sorted by cell, row after row.

    `keys` holds each point's `row * columns + column`.
    """

    def __init__(self, keys: np.ndarray, columns: int) -> None:
        self.keys = keys
        self.columns = columns

    @classmethod
    def of(cls, points: np.ndarray, crop_size: float) -> tuple["Plan", np.ndarray]:
        """The plan of these points, and the order to put them in."""
        column = cell_numbers(points[:, 0], crop_size / CROP_CELLS)
        columns = int(column.max()) + 1
        keys = cell_numbers(points[:, 1], crop_size / CROP_CELLS) * columns + column
        order = np.argsort(keys, kind="stable")
        return cls(keys[order], columns), order

    def cells(self, index: np.ndarray) -> np.ndarray:
        """The (row, column) of each of these points."""
        return np.stack(np.divmod(self.keys[index], self.columns), axis=-1)

    def fit(self, corners: np.ndarray) -> np.ndarray:
        """Move squares that jut out of the scene back inside."""
        shape = np.array([self.keys[-1] // self.columns + 1, self.columns])
        return corners.clip(0, np.maximum(shape - CROP_CELLS, 0))

    def square(self, corner: np.ndarray) -> np.ndarray:
        """The points of the square whose lowest cell is `corner`."""
        first = (corner[0] + np.arange(CROP_CELLS)) * self.columns + corner[1]
        width = min(CROP_CELLS, self.columns - corner[1])
        starts = np.searchsorted(self.keys, first)
        counts = np.searchsorted(self.keys, first + width) - starts
        return np.repeat(starts - (counts.cumsum() - counts), counts) + np.arange(counts.sum())

    def cover(self) -> np.ndarray:
        """Corners of squares that hold every point, each overlapping the next by half."""
        step = CROP_CELLS // 2
        row, column = np.divmod(self.keys[run_starts(self.keys)], self.columns)
        blocks = np.unique(row // step * self.columns + column // step)
        corners = np.stack(np.divmod(blocks, self.columns), axis=-1)
        shifts = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
        return np.unique(self.fit((corners[:, None] - shifts).reshape(-1, 2) * step), axis=0)
