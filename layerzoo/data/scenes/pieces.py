"""Runs a model over a scene, in overlapping pieces shaped like its training crops."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from layerzoo.data.scenes.memory import free_bytes, is_out_of_memory
from layerzoo.data.scenes.preprocessing import Preprocessing
from layerzoo.data.scenes.scene import Scene
from layerzoo.data.scenes.squares import Squares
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
    # A row for each class: a softmax over a few adjacent numbers is slow on a CPU.
    votes = scene.features.new_zeros(len(preprocessing.classes), len(scene.points))
    squares = Squares(scene, preprocessing)
    pieces = (_PackedPieces if preprocessing.packed else _PaddedPieces)(squares, preprocessing)
    most, done = _batch_points(votes.device), 0
    while done < len(pieces):
        try:
            for index, weight, output, count in pieces.run(model, pieces.batches(done, most)):
                logits = logits_of(output).flatten(0, -2).T.contiguous()
                weighted = logits.float().softmax(dim=0).mul_(weight.flatten())
                votes.scatter_add_(1, index.flatten().expand_as(weighted), weighted)
                done += count
                del output, logits, weighted  # which would split blocks in the next call
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            failed = pieces.batches(done, most)[0]
            if len(failed) == 1:
                raise UserError(
                    f"one crop of {pieces.points_in(failed)} points doesn't fit in the free memory "
                    f"of {votes.device}; free some, or use the CPU"
                ) from error
            most = pieces.points_in(failed) // 2
        if progress:
            progress(done, len(pieces))
    return votes.div_(votes.sum(dim=0)).T


def logits_of(output: Output) -> Tensor:
    return output if isinstance(output, Tensor) else output["output"]


def _batch_points(device: torch.device) -> int:
    most = _BATCH_POINTS.get(device.type, _BATCH_POINTS["cpu"])
    return int(min(most, free_bytes(device) / _BYTES_A_POINT))


# The voxels, the weights of their votes, the model's output, and how many pieces that was.
_Votes = Iterator[tuple[Tensor, Tensor, Output, int]]


@dataclass
class _Pieces:
    """A square with more than `num_points` takes several pieces."""

    squares: Squares
    preprocessing: Preprocessing

    def __post_init__(self) -> None:
        size = self.preprocessing.num_points
        self._places = [
            (square, part)
            for square, count in enumerate(self.squares.host_sizes)
            for part in range(math.ceil(count / size))
        ]
        self._offsets = [0, *accumulate(self._size(*place) for place in self._places)]

    def __len__(self) -> int:
        return len(self._places)

    def batches(self, start: int, most: int) -> list[range]:
        """The pieces of the next few calls: `most` points in each, or else a single piece."""
        batches: list[range] = []
        while start < len(self) and len(batches) < _BATCHES_AT_ONCE:
            stop = max(start + 1, bisect_right(self._offsets, self._offsets[start] + most) - 1)
            batches.append(range(start, stop))
            start = stop
        return batches

    def points_in(self, batch: range) -> int:
        return self._offsets[batch.stop] - self._offsets[batch.start]

    def _size(self, square: int, part: int) -> int:
        return self.preprocessing.num_points


class _PaddedPieces(_Pieces):
    """Pieces of exactly `num_points`. A square's last one is filled up with repeats."""

    _arrays: tuple[Tensor, ...] = ()

    def run(self, model: Model, batches: list[range]) -> _Votes:
        start, stop = batches[0].start, batches[-1].stop
        if self._arrays:
            # New arrays would split the blocks that the model has left in a GPU's cache, and it
            # would reserve others. The first pieces are the most, so their arrays hold any.
            for array, values in zip(self._arrays, self._cut(start, stop), strict=True):
                array[: stop - start] = values
            del values
        else:
            self._arrays = self._cut(start, stop)
        for batch in batches:
            rows = slice(batch.start - start, batch.stop - start)
            index, weight, points, features = (array[rows] for array in self._arrays)
            inputs = (points, features) if features.shape[-1] else (points,)
            yield index, weight, model(*inputs), len(batch)

    def _cut(self, start: int, stop: int) -> tuple[Tensor, ...]:
        squares, size = self.squares, self.preprocessing.num_points
        first, last = self._places[start][0], self._places[stop - 1][0]
        members, sizes = squares.members(first, last + 1), squares.sizes[first : last + 1]
        square, part = members.new_tensor(self._places[start:stop]).T
        slots = part[:, None] * size + torch.arange(size, device=members.device)
        count, offset = sizes[square - first, None], (sizes.cumsum(0) - sizes)[square - first, None]
        index = members.take(offset + slots % count)
        weight = squares.weights(index, square[:, None]) * (slots < count)
        return index, weight, *self.preprocessing.model_input(squares.scene, index)


class _PackedPieces(_Pieces):
    """Whole squares, or equal parts of one, for a model that takes packed batches."""

    def run(self, model: Model, batches: list[range]) -> _Votes:
        for batch in batches:
            pieces = [self._piece(*self._places[number]) for number in batch]
            offsets = [0, *accumulate(len(piece[0]) for piece in pieces)]
            index, weight, points, features = map(torch.cat, zip(*pieces, strict=True))
            inputs = (points, features) if features.shape[-1] else (points,)
            yield index, weight, model(*inputs, offsets=index.new_tensor(offsets)), len(batch)

    def _parts(self, square: int) -> int:
        return math.ceil(self.squares.host_sizes[square] / self.preprocessing.num_points)

    def _size(self, square: int, part: int) -> int:
        return len(range(part, self.squares.host_sizes[square], self._parts(square)))

    def _piece(self, square: int, part: int) -> tuple[Tensor, ...]:
        squares = self.squares
        # In the scene's order, as a network lets the first point of a voxel stand for it.
        index = squares.members(square, square + 1)[part :: self._parts(square)].sort().values
        weight = squares.weights(index, square)
        return index, weight, *self.preprocessing.model_input(squares.scene, index)
