"""Sparse grids over a scene. Only occupied cells take memory, so stray points do no harm."""

from dataclasses import dataclass

import torch
from torch import Tensor

from layerzoo.errors import UserError

# Seen from above, a crop is a square of 64 cells a side, and a block one of 32.
CROP_CELLS = 64
BLOCK_BITS = 5
BLOCK_CELLS = 1 << BLOCK_BITS
# A cell's key is `row * ROW + column`. Both may be negative.
ROW = 2**32
_MOST_CELLS = 2**31 - 2**12


def pack(cells: Tensor) -> Tensor:
    """The keys of (..., 2) rows and columns."""
    return cells[..., 0] * ROW + cells[..., 1]


def unpack(keys: Tensor) -> Tensor:
    row = (keys + ROW // 2) >> 32
    return torch.stack([row, keys - row * ROW], dim=-1)


def require_reach(bounds: Tensor, size: float) -> None:
    """Refuse lowest and highest coordinates, (2, D), between which cells can't be numbered."""
    for start, end in bounds.T.tolist():
        if (end - start) / size >= _MOST_CELLS:
            raise UserError(
                f"its coordinates run from {start:g} to {end:g}, too far for cells of {size:g}; "
                "remove stray points, or check that voxel_size and crop_size are in the file's "
                "units"
            )


def cell_numbers(points: Tensor, origin: Tensor, size: float) -> Tensor:
    # By a tensor: CUDA multiplies by a number's reciprocal, which moves points on a cell's edge.
    return (points - origin).div_(torch.full_like(origin, size)).floor_().long()


def run_offsets(sorted_keys: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The distinct keys, each row's place among them, and the offsets of their runs."""
    keys, place, counts = sorted_keys.unique_consecutive(return_inverse=True, return_counts=True)
    return keys, place, torch.cat([counts.new_zeros(1), counts.cumsum(0)])


def first_rows(keys: Tensor) -> tuple[Tensor, Tensor]:
    """The first row with each key, by rising key, and each row's place among those."""
    ordered, order = keys.sort(stable=True)
    _, place, offsets = run_offsets(ordered)
    return order[offsets[:-1]], torch.empty_like(place).index_copy_(0, order, place)


def thin(points: Tensor, origin: Tensor, voxel_size: float) -> tuple[Tensor, Tensor]:
    """Keep the first point of each voxel: the rows kept, and each point's place among them."""
    cells = cell_numbers(points, origin, voxel_size)
    cells -= cells.amin(dim=0)
    width, depth, height = (cells.amax(dim=0) + 1).tolist()
    keys = cells[:, 0] * depth + cells[:, 1]
    if width * depth * height >= 2**63:
        keys = first_rows(keys)[1]
    return first_rows(keys * height + cells[:, 2])


def expand(starts: Tensor, counts: Tensor, total: int) -> Tensor:
    """The rows of these ranges, one after another. `total` is the sum of `counts`."""
    shifts = starts - (counts.cumsum(0) - counts)
    rows = shifts.repeat_interleave(counts, output_size=total)
    return rows.add_(torch.arange(total, device=rows.device))


@dataclass(frozen=True)
class Plan:
    """Finds the points of a square, given that they are sorted by cell, row after row."""

    keys: Tensor  # (V,) of each point's cell
    extent: Tensor  # (2, 2) the lowest and the highest row and column of the whole scan

    def to(self, device: torch.device) -> "Plan":
        return Plan(self.keys.to(device), self.extent.to(device))

    def cells(self, index: Tensor | int) -> Tensor:
        """The (row, column) of each of these points."""
        return unpack(self.keys[index])

    def fit(self, corners: Tensor) -> Tensor:
        """Move squares that jut out of the scan back inside."""
        low, high = self.extent
        return corners.minimum(high + 1 - CROP_CELLS).maximum(low)

    def ranges(self, corners: Tensor) -> tuple[Tensor, Tensor]:
        """The first point and the number of points in each row of these squares, (..., 64)."""
        rows = torch.arange(CROP_CELLS, device=corners.device)
        first = pack(corners)[..., None] + rows * ROW
        starts = torch.searchsorted(self.keys, first)
        return starts, torch.searchsorted(self.keys, first + CROP_CELLS) - starts

    def square(self, corner: Tensor) -> Tensor:
        """The points of the square whose lowest cell is `corner`."""
        starts, counts = self.ranges(corner)
        return expand(starts, counts, int(counts.sum()))

    def cover(self) -> Tensor:
        """Corners of squares that hold every point, each overlapping the next by half."""
        blocks = unpack((self.keys >> BLOCK_BITS).unique_consecutive() << BLOCK_BITS) >> BLOCK_BITS
        blocks = unpack(pack(blocks).unique())
        shifts = blocks.new_tensor([[0, 0], [0, 1], [1, 0], [1, 1]])
        return unpack(pack(self.fit((blocks[:, None] - shifts) * BLOCK_CELLS)).unique())
