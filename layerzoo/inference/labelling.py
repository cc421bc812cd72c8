"""From the chunks of a scan to a label for each of their points, in bounded memory."""

from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass
from itertools import count, groupby
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor, nn

from layerzoo import io
from layerzoo.data.scenes import familiarity
from layerzoo.data.scenes.chunks import Standing, feature_table
from layerzoo.data.scenes.memory import on_host, release_cache
from layerzoo.data.scenes.pieces import Progress, logits_of, voxel_probabilities
from layerzoo.data.scenes.preprocessing import Preprocessing
from layerzoo.data.scenes.scan import Scan, Span, Tile, require_points
from layerzoo.data.scenes.shelf import Shelf, Stored
from layerzoo.errors import UserError
from layerzoo.inference.overlap import read_ahead

Say = Callable[[str], None]
"""Takes a note on the scan."""

_ANSWER = np.dtype([("label", np.int32), ("confidence", np.float32)])
_NO_ANSWER = np.array((-1, 0), _ANSWER)


@dataclass(frozen=True)
class Segmenter:
    """A model, and what it must be fed. Without `preprocessing` it gets the points as they are."""

    model: nn.Module
    device: torch.device
    preprocessing: Preprocessing | None
    features: list[str]
    classes: list[list[int]]

    def codes(self) -> np.ndarray:
        """The code of each class and, last, the lowest unused one, which label -1 picks."""
        used = {code for codes in self.classes for code in codes}
        spare = next(code for code in count() if code not in used)
        return compact_codes([*(codes[0] for codes in self.classes), spare])

    def read(self, clouds: Iterable[io.PointCloud], shelf: Shelf) -> "Labelling":
        """Takes in a whole scan, as even chunks."""
        if self.preprocessing is None:
            return PlainLabelling(self, clouds)
        return TiledLabelling(self, self.preprocessing, clouds, shelf)


class TiledLabelling:
    def __init__(
        self,
        segmenter: Segmenter,
        trained: Preprocessing,
        clouds: Iterable[io.PointCloud],
        shelf: Shelf,
    ) -> None:
        self._model, self._device, self._trained = segmenter.model, segmenter.device, trained
        with closing(read_ahead(clouds)) as coming:
            self._scan = scan = Scan(coming, trained.layout, shelf, segmenter.device)
        require_points(scan)
        self.size = scan.size
        self._answers: list[list[tuple[list[Span], Stored]]] = [[] for _ in scan.chunks]

    def run(self, say: Say, progress: Progress) -> Generator[int, None, None]:
        """Yields the number of each chunk, in order, as soon as all of its points have labels."""
        scan, preprocessing = self._scan, self._compared_with_training(say)
        waiting = [chunk.record_count for chunk in scan.chunks]
        total, ready, said = sum(waiting), 0, set()

        def say_once(note: str) -> None:
            if note not in said:
                said.add(note)
                say(note)

        def advance(step: int, steps: int) -> None:
            progress(total - sum(waiting) + size * step // steps, total)

        with closing(read_ahead(map(scan.tile, scan.cores))) as tiles:
            for tile in tiles:
                size = _length(tile.spans)
                answers = self._label(tile, preprocessing, say_once, advance)
                for number, group in groupby(tile.spans, itemgetter(0)):
                    length = _length(spans := list(group))
                    self._answers[number].append((spans, scan.shelf.put(answers[:length].copy())))
                    answers, waiting[number] = answers[length:], waiting[number] - length
                advance(0, 1)
                while ready < len(waiting) and not waiting[ready]:
                    yield ready
                    ready += 1

    def answers(self, chunk: int) -> tuple[np.ndarray, np.ndarray]:
        """The labels of a chunk's points and their probabilities. Any thread may ask."""
        shelf, stored = self._scan.shelf, self._scan.chunks[chunk]
        # One more, for the record -1 of the points without a position.
        records = np.full(stored.record_count + 1, _NO_ANSWER)
        for spans, part in self._answers[chunk]:
            answers = shelf.get(part)
            for _, start, stop in spans:
                records[start:stop], answers = answers[: stop - start], answers[stop - start :]
        points = records.take(shelf.get(stored.record_of_point))
        return points["label"].copy(), points["confidence"].copy()

    def _compared_with_training(self, say: Say) -> Preprocessing:
        scan = self._scan
        if not scan.cores:
            return self._trained
        ranges = familiarity.FieldRanges.of(scan.sample)
        own, note = familiarity.with_color_depth(self._trained, ranges)
        notes = [note, *familiarity.field_notes(own, ranges), *familiarity.density_notes(own, scan)]
        if scan.without_echo:
            notes.append(
                f"its {scan.without_echo:,} points at (0, 0, 0) count as beams without an echo, "
                "and get no label"
            )
        for note in filter(None, notes):
            say(note)
        return own

    def _label(
        self, tile: Tile, preprocessing: Preprocessing, say: Say, progress: Progress
    ) -> np.ndarray:
        is_large = len(self._scan.chunks) > 1
        if is_large:
            release_cache(self._device)
        scene = (self._scan.scene(tile) or [None])[0]
        tile.columns.clear()
        if is_large:
            release_cache(self._device)
        if scene is None:
            return np.full(_length(tile.spans), _NO_ANSWER)
        for note in familiarity.ground_notes(preprocessing, scene):
            say(note)
        try:
            probabilities = voxel_probabilities(self._model, scene, preprocessing, progress)
        except UserError:
            raise
        except ValueError as error:  # such as a stray point beyond the reach of its voxels
            raise UserError(f"the model refuses it: {error}") from error
        return _best(probabilities, scene.voxel_of_record)


class PlainLabelling:
    """All points in one call of the model, which is all that is known of how to feed it."""

    def __init__(self, segmenter: Segmenter, clouds: Iterable[io.PointCloud]) -> None:
        self._segmenter, self._clouds = segmenter, list(clouds)
        self._starts = np.cumsum([0, *map(len, self._clouds)])
        self.size = int(self._starts[-1])
        self._answers = np.full(self.size, _NO_ANSWER)

    def run(self, say: Say, progress: Progress) -> Generator[int, None, None]:
        if self.size:
            own = self._segmenter
            rows, inputs = plain_input(self._clouds, own.features, own.device)
            with torch.no_grad():
                probabilities = logits_of(own.model(*inputs))[0].float().softmax(dim=-1)
            self._answers[rows] = _best(probabilities, slice(None))
            progress(1, 1)
        yield from range(len(self._clouds))

    def answers(self, chunk: int) -> tuple[np.ndarray, np.ndarray]:
        points = self._answers[self._starts[chunk] : self._starts[chunk + 1]]
        return points["label"].copy(), points["confidence"].copy()


Labelling = TiledLabelling | PlainLabelling


def plain_input(
    clouds: list[io.PointCloud], features: list[str], device: torch.device
) -> tuple[np.ndarray, list[Tensor]]:
    """The mask of the points that have a position, and those as a model's batch of one."""
    rows = np.concatenate([Standing.of(cloud).placed for cloud in clouds])
    if not rows.any():
        raise UserError("it has no points with finite coordinates")
    arrays = [np.concatenate([cloud.points for cloud in clouds])]
    if features:
        arrays.append(np.concatenate([feature_table(cloud, features) for cloud in clouds]))
    return rows, [torch.from_numpy(array[rows]).float().to(device)[None] for array in arrays]


def compact_codes(codes: list[int]) -> np.ndarray:
    """The codes in the smallest of the integer types that file formats commonly have."""
    array = np.array(codes, dtype=np.int64)
    small = (array.astype(dtype) for dtype in (np.uint8, np.int32))
    return next((cast for cast in small if np.array_equal(cast, array)), array)


def require_finite(probabilities: Tensor) -> None:
    if not probabilities.isfinite().all():
        raise UserError("the model answers NaN for it; its training may have diverged")


def _best(probabilities: Tensor, rows: Tensor | slice) -> np.ndarray:
    confidence, labels = (values[rows] for values in probabilities.max(dim=-1))
    require_finite(confidence)
    pairs = torch.stack([labels.int(), confidence.view(torch.int32)], dim=1)
    return on_host(pairs).view(_ANSWER)[:, 0]


def _length(spans: list[Span]) -> int:
    return sum(stop - start for _, start, stop in spans)
