"""Divides a scan's blocks into rectangles that hold about equally many points."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from layerzoo.data.scenes.grid import pack

# In blocks. A square reaches up to two blocks past a point, and the heights look one further.
MARGIN = 3
# Without the margin.
TILE_POINTS = 3_000_000
# On the device, for each of those: with the margin, and room for the model beside the tile.
BYTES_A_POINT = 600
# A block counts as at least this many points, as its squares take memory too.
_FEWEST_POINTS = 64


@dataclass(frozen=True)
class Rectangle:
    low: Tensor  # row and column of the first block
    high: Tensor  # and of the last

    def grown(self, blocks: int) -> "Rectangle":
        return Rectangle(self.low - blocks, self.high + blocks)

    def holds(self, blocks: Tensor) -> Tensor:
        low, high = self.low.to(blocks.device), self.high.to(blocks.device)
        return ((blocks >= low) & (blocks <= high)).all(dim=-1)

    def meets(self, other: "Rectangle") -> bool:
        return bool(((self.low <= other.high) & (other.low <= self.high)).all())

    def key_ranges(self, blocks: Tensor) -> Tensor:
        """For each of its rows that holds one of `blocks`, its first key and the one past it."""
        rows = blocks[self.holds(blocks), 0].unique()
        columns = torch.stack([self.low[1], self.high[1] + 1])
        return pack(torch.stack(torch.broadcast_tensors(rows[:, None], columns), dim=-1))


def around(blocks: Tensor) -> Rectangle:
    return Rectangle(blocks.amin(dim=0), blocks.amax(dim=0))


def divide(blocks: Tensor, counts: Tensor, most: float) -> list[Rectangle]:
    """Rectangles that hold each of these (B, 2) blocks once, and `most` points where they can."""
    whole, counts = around(blocks), counts.clamp(min=_FEWEST_POINTS)
    sides = whole.high - whole.low + 1
    total = int(counts.sum())
    parts = math.ceil(total / max(most, 1))
    # Below that size the margin would be most of a tile, and halving would save nothing.
    if parts <= 1 or sides.max() <= MARGIN:
        return [whole]
    along = blocks[:, int(sides.argmax())]
    ordered, order = along.sort()
    cut = ordered[torch.searchsorted(counts[order].cumsum(0), total * (parts // 2) // parts)]
    first = along <= cut.clamp(max=ordered[-1] - 1)
    return divide(blocks[first], counts[first], most) + divide(blocks[~first], counts[~first], most)
