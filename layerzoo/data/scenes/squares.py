"""The squares that cover a scene, the points that each takes, and how much their votes count."""

from bisect import bisect_right
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from layerzoo.data.scenes.grid import CROP_CELLS, ROW, expand, pack
from layerzoo.data.scenes.preprocessing import Preprocessing
from layerzoo.data.scenes.scene import Scene

# A square's middle is what lies inside this many cells from its edges, and all that is beyond it at
# the edge of the scan. The middles of the squares hold every point.
_RIM = CROP_CELLS // 4
# A square goes without its last piece if no more than this share of it would be new points.
_SMALL_REST = 0.25


class Squares:
    """Those that hold a voxel of the scene's core, emptiest first.

    A square's shuffle follows from its number of points alone, so it is the same in any tile. In
    version 1, one generator shuffles the squares of an undivided scan in turn, and none is trimmed.

    Attributes:
        sizes: how many points each takes; `host_sizes` has them as a list.
    """

    def __init__(self, scene: Scene, preprocessing: Preprocessing) -> None:
        self.scene, corners = scene, scene.plan.cover()
        starts, counts = scene.plan.ranges(corners)
        wanted = starts.new_zeros(len(scene.points) + 1)
        wanted = wanted.index_fill_(0, scene.voxel_of_record.long() + 1, 1).cumsum_(0)
        chosen = (wanted[starts + counts] > wanted[starts]).any(dim=1).nonzero()[:, 0]
        held = counts.sum(dim=1)[chosen]
        self._held, order = held.sort(stable=True)
        self._corners = corners[chosen[order]]
        self._starts, self._counts = starts[chosen[order]], counts[chosen[order]]
        self._host_held = self._held.tolist()

        random, self._drawn, self.sizes = np.random.default_rng(0), None, self._held
        if scene.whole and preprocessing.layout.version == 1:
            drawn = [random.permutation(size) for size in held.tolist()]
            self._drawn = [drawn[square] for square in order.tolist()]
        else:
            ranks = random.integers(2**62, size=self._host_held[-1])
            self._shuffle = torch.from_numpy(ranks).to(held.device).argsort()
            if not preprocessing.packed:
                self._trim(preprocessing.num_points)
        self.host_sizes = self.sizes.tolist()

        cells = torch.arange(CROP_CELLS, device=held.device)
        nearness = 1 - (cells * 2 + (1 - CROP_CELLS)).abs() / CROP_CELLS
        self._weights = nearness.outer(nearness).float()

    def members(self, first: int, stop: int) -> Tensor:
        """The shuffled points of these squares, one square after another."""
        squares = slice(first, stop)
        held, total = self._held[squares], sum(self._host_held[squares])
        rows = expand(self._starts[squares].flatten(), self._counts[squares].flatten(), total)
        if self._drawn is not None:
            places = torch.from_numpy(np.concatenate(self._drawn[squares])).to(rows.device)
        else:
            places = torch.cat(list(self._shuffles(first, stop)))
        square = torch.repeat_interleave(held, output_size=total)
        rows = rows.index_select(0, places.add_((held.cumsum(0) - held).take(square)))
        if sum(self.host_sizes[squares]) == total:
            return rows

        # A trimmed square leaves out the first points of its rim.
        middle = self._middles(squares).flatten(1)
        on_rim = ~middle.take(square * CROP_CELLS**2 + self._cells(rows, square + first))
        rims = held - self._in_middle[squares]
        spared = rims.cumsum(0) - rims + held - self.sizes[squares]
        return rows.masked_select(~on_rim | (on_rim.cumsum(0) > spared.take(square)))

    def weights(self, rows: Tensor, square: Tensor | int) -> Tensor:
        """A point near the edge lacks context, so its vote counts for little."""
        return self._weights.take(self._cells(rows, square))

    def _shuffles(self, first: int, stop: int) -> Iterator[Tensor]:
        """Each square's is the longest one without the larger numbers. Like sizes go together."""
        while first < stop:
            end = bisect_right(self._host_held, 2 * self._host_held[first], first, stop)
            shuffle = self._shuffle[self._shuffle < self._host_held[end - 1]]
            yield shuffle.masked_select(shuffle < self._held[first:end, None])
            first = end

    def _cells(self, rows: Tensor, square: Tensor | int) -> Tensor:
        """The points' cells, numbered row after row within their square."""
        keys = self.scene.plan.keys.take(rows).sub_(pack(self._corners)[square])
        return keys.sub_(keys >> 32, alpha=ROW - CROP_CELLS)

    def _middle_bounds(self, squares: slice) -> tuple[Tensor, Tensor]:
        """The first row and column within each square, and those past the last."""
        corners, (low, high) = self._corners[squares], self.scene.plan.extent
        first = torch.where(corners > low, _RIM, 0)
        return first, torch.where(corners + CROP_CELLS <= high, CROP_CELLS - _RIM, CROP_CELLS)

    def _middles(self, squares: slice) -> Tensor:
        first, stop = self._middle_bounds(squares)
        cells = torch.arange(CROP_CELLS, device=first.device)
        inside = (cells >= first[..., None]) & (cells < stop[..., None])
        return inside[:, 0, :, None] & inside[:, 1, None, :]

    def _trim(self, size: int) -> None:
        """A piece of mostly repeats costs as much as any. Points of the rim get other votes."""
        first, stop = self._middle_bounds(slice(None))
        rows = torch.arange(CROP_CELLS, device=first.device)
        keys = pack(self._corners)[:, None] + rows * ROW
        start, end = (
            torch.searchsorted(self.scene.plan.keys, keys + b[:, 1:]) for b in (first, stop)
        )
        self._in_middle = ((end - start) * ((rows >= first[:, :1]) & (rows < stop[:, :1]))).sum(1)
        rest = self._held % size
        fewer = self._held - rest
        spare = (rest <= size * _SMALL_REST) & (fewer >= self._in_middle.clamp(min=1))
        self.sizes = torch.where(spare, fewer, self._held)
