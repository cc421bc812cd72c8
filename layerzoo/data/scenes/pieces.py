"""Runs a model over a scene, in overlapping pieces shaped like its training crops."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from layerzoo.data.scenes.grid import CROP_CELLS, expand
from layerzoo.data.scenes.preprocessing import Preprocessing
from layerzoo.data.scenes.scene import Scene
from layerzoo.errors import UserError

Progress = Callable[[int, int], None]
Output = Tensor | Mapping[str, Tensor]
Model = Callable[..., Output]

# Points in one call of the model: enough to fill a GPU, and few enough for a CPU's caches.
_BATCH_POINTS = {"cuda": 2**17, "cpu": 2**14}
# A first guess at a model's need, from PointNeXt with 32 neighbours of every point.
_BYTES_A_POINT = 12_000
# Pieces are cut for this many calls at once.
_BATCHES_AT_ONCE = 8


@torch.no_grad()
def voxel_probabilities(
    model: Model, scene: Scene, preprocessing: Preprocessing, progress: Progress | None = None
) -> Tensor:
    """The probability of each class in each voxel, (V, classes); NaN in parts of the margin.

    The scene is on the model's device. `progress(done, total)` is called as the pieces go by.
    """
    votes = scene.features.new_zeros(len(scene.points), len(preprocessing.classes))
    squares = _Squares(scene, in_turn=scene.whole and preprocessing.layout.version == 1)
    pieces = (_PackedPieces if preprocessing.packed else _PaddedPieces)(squares, preprocessing)
    batch = max(1, _batch_points(votes.device) // preprocessing.num_points)
    done = 0
    while done < len(pieces):
        stop = min(done + batch * _BATCHES_AT_ONCE, len(pieces))
        try:
            for index, weight, output, count in pieces.run(model, done, stop, batch):
                weighted = logits_of(output).float().softmax(dim=-1) * weight[..., None]
                votes.index_add_(0, index.flatten(), weighted.flatten(0, -2))
                done += count
        except torch.OutOfMemoryError as error:
            if batch == 1:
                raise UserError(
                    f"one crop of {preprocessing.num_points} points doesn't fit in the free memory "
                    f"of {votes.device}; free some, or use the CPU"
                ) from error
            batch //= 2
        if progress:
            progress(done, len(pieces))
    return votes.div_(votes.sum(dim=-1, keepdim=True))


def logits_of(output: Output) -> Tensor:
    return output if isinstance(output, Tensor) else output["output"]


def _batch_points(device: torch.device) -> int:
    if device.type != "cuda":
        return _BATCH_POINTS["cpu"]
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    free = torch.cuda.mem_get_info(device)[0] + cached
    return min(_BATCH_POINTS["cuda"], free // _BYTES_A_POINT)


class _Squares:
    """The squares that hold a voxel of the scene's core, emptiest first, with shuffled points.

    A square's shuffle follows from its number of points alone, so it is the same in any tile. With
    `in_turn`, one generator shuffles square after square instead.
    """

    def __init__(self, scene: Scene, in_turn: bool) -> None:
        self.scene, corners = scene, scene.plan.cover()
        starts, counts = scene.plan.ranges(corners)
        wanted = starts.new_zeros(len(scene.points) + 1)
        wanted = wanted.index_fill_(0, scene.voxel_of_record.long() + 1, 1).cumsum_(0)
        chosen = (wanted[starts + counts] > wanted[starts]).any(dim=1).nonzero()[:, 0]
        sizes = counts.sum(dim=1)[chosen]
        self.sizes, order = sizes.sort(stable=True)
        self.corners = corners[chosen[order]]
        self._starts, self._counts = starts[chosen[order]], counts[chosen[order]]
        self.host_sizes = self.sizes.tolist()

        random = np.random.default_rng(0)
        self._drawn = None
        if in_turn:
            drawn = [random.permutation(size) for size in sizes.tolist()]
            self._drawn = [drawn[square] for square in order.tolist()]
        else:
            ranks = random.integers(2**62, size=self.host_sizes[-1])
            self._shuffle = torch.from_numpy(ranks).to(sizes.device).argsort()

    def members(self, first: int, stop: int) -> Tensor:
        """The shuffled points of these squares, one square after another."""
        sizes, total = self.sizes[first:stop], sum(self.host_sizes[first:stop])
        rows = expand(self._starts[first:stop].flatten(), self._counts[first:stop].flatten(), total)
        if self._drawn is not None:
            places = torch.from_numpy(np.concatenate(self._drawn[first:stop])).to(rows.device)
        else:
            shuffle = self._shuffle[self._shuffle < self.host_sizes[stop - 1]]
            places = shuffle.masked_select(shuffle < sizes[:, None])
        places += (sizes.cumsum(0) - sizes).repeat_interleave(sizes, output_size=total)
        return rows.index_select(0, places)

    def weights(self, index: Tensor, corners: Tensor) -> Tensor:
        """A point near the edge lacks context, so its vote counts for little."""
        cells = (self.scene.plan.cells(index) - corners).float()
        nearness = 1 - (cells * 2 + (1 - CROP_CELLS)).abs() / CROP_CELLS
        return nearness[..., 0] * nearness[..., 1]


# The voxels, the weights of their votes, the model's output, and how many pieces that was.
_Votes = Iterator[tuple[Tensor, Tensor, Output, int]]


@dataclass
class _Pieces:
    """A square with more than `num_points` takes several pieces."""

    squares: _Squares
    preprocessing: Preprocessing

    def __post_init__(self) -> None:
        size = self.preprocessing.num_points
        self._places = [
            (square, part)
            for square, count in enumerate(self.squares.host_sizes)
            for part in range(math.ceil(count / size))
        ]

    def __len__(self) -> int:
        return len(self._places)


class _PaddedPieces(_Pieces):
    """Pieces of exactly `num_points`. A square's last one is filled up with repeats."""

    def run(self, model: Model, start: int, stop: int, batch: int) -> _Votes:
        squares, size = self.squares, self.preprocessing.num_points
        first, last = self._places[start][0], self._places[stop - 1][0]
        members, sizes = squares.members(first, last + 1), squares.sizes[first : last + 1]
        square, part = members.new_tensor(self._places[start:stop]).T
        slots = part[:, None] * size + torch.arange(size, device=members.device)
        count, offset = sizes[square - first, None], (sizes.cumsum(0) - sizes)[square - first, None]
        index = members.take(offset + slots % count)
        weight = squares.weights(index, squares.corners[square, None]) * (slots < count)
        points, features = self.preprocessing.model_input(squares.scene, index)
        del members, slots
        for begin in range(0, len(index), batch):
            rows = slice(begin, begin + batch)
            inputs = (points[rows], features[rows]) if features.shape[-1] else (points[rows],)
            yield index[rows], weight[rows], model(*inputs), len(index[rows])


class _PackedPieces(_Pieces):
    """Whole squares, or equal parts of one, for a model that takes packed batches."""

    def run(self, model: Model, start: int, stop: int, batch: int) -> _Votes:
        for begin in range(start, stop, batch):
            places = self._places[begin : min(begin + batch, stop)]
            pieces = [self._piece(*place) for place in places]
            offsets = [0, *accumulate(len(piece[0]) for piece in pieces)]
            index, weight, points, features = map(torch.cat, zip(*pieces, strict=True))
            inputs = (points, features) if features.shape[-1] else (points,)
            yield index, weight, model(*inputs, offsets=index.new_tensor(offsets)), len(pieces)

    def _piece(self, square: int, part: int) -> tuple[Tensor, ...]:
        squares = self.squares
        parts = math.ceil(squares.host_sizes[square] / self.preprocessing.num_points)
        # In the scene's order, as a network lets the first point of a voxel stand for it.
        index = squares.members(square, square + 1)[part::parts].sort().values
        weight = squares.weights(index, squares.corners[square])
        return index, weight, *self.preprocessing.model_input(squares.scene, index)
