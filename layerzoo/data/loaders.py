"""Batches for one rank, on its device. Order and randomness follow from the seed and the epoch."""

import math
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from layerzoo.data.augment import Augmentation
from layerzoo.data.sets import (
    Batch,
    CloudSet,
    EvaluationSamples,
    Samples,
    StreamedSet,
    as_batch,
    check_values,
)
from layerzoo.errors import UserError

# Clouds in memory are gathered and augmented this many points at a time, so that a step launches
# no kernel for its data.
_POINTS_AT_ONCE = 2**20
_ORDER, _AUGMENTATION, _SAMPLE, TORCH_RANDOMNESS = range(4)


def derive_seed(*key: int) -> int:
    """Unrelated seeds for different keys."""
    return int(np.random.SeedSequence(key).generate_state(1, np.uint64)[0] >> np.uint64(1))


@dataclass(frozen=True)
class Feed:
    """Where batches go and how they are made."""

    device: torch.device
    batch_size: int
    num_classes: int
    on_exit: ExitStack
    """Ends the workers."""
    num_workers: int = 0
    rank: int = 0
    world_size: int = 1


class Share:
    """One rank's part of an evaluation step, wrapped so that Lightning and DDP leave it alone."""

    def __init__(self, item: Any) -> None:
        self.item = item


class TrainingBatches:
    """An epoch's shuffled samples, dealt to the ranks. The last, partial batch is dropped."""

    def __init__(
        self,
        samples: Samples,
        feed: Feed,
        augmentation: Augmentation,
        seed: int,
        current_epoch: Callable[[], int],
    ) -> None:
        self._reader = _reader(samples, feed)
        self._count, self._feed, self._augmentation = len(samples), feed, augmentation
        self._seed, self._current_epoch = seed, current_epoch
        # A set smaller than one batch still gives a step, with the two rows that BatchNorm needs.
        self._size = min(self._reader.batch_size, max(2, self._count // feed.world_size))

    def __len__(self) -> int:
        return max(1, self._count // (self._size * self._feed.world_size))

    def __iter__(self) -> Iterator[Batch]:
        feed, seed, epoch = self._feed, self._seed, self._current_epoch()
        order = np.random.default_rng([_ORDER, seed, epoch]).permutation(self._count)
        mine = np.resize(order, (len(self), feed.world_size, self._size))[:, feed.rank]
        generator = torch.Generator(feed.device)
        generator.manual_seed(derive_seed(_AUGMENTATION, seed, epoch, feed.rank))
        for clouds in self._reader.read(list(mine), (_SAMPLE, seed, epoch)):
            clouds = self._augmentation(clouds, generator)
            for start in range(0, len(clouds.points), self._size):
                yield clouds.rows(slice(start, start + self._size))


class EvaluationBatches:
    """Every sample once, on one rank.

    Whole batches are dealt out, so they are the same on any number of ranks. A rank left short
    gets None, to stay in step with the others.
    """

    def __init__(self, samples: EvaluationSamples, feed: Feed) -> None:
        self._source = _reader(samples, feed) if isinstance(samples, Samples) else samples
        size = 1 if isinstance(self._source, Sequence) else self._source.batch_size
        batches = np.split(np.arange(len(samples)), range(size, len(samples), size))
        self._mine = batches[feed.rank :: feed.world_size]
        self._steps = math.ceil(len(batches) / feed.world_size)

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[Share]:
        source = self._source
        if isinstance(source, Sequence):
            yield from (Share(source[int(rows[0])]) for rows in self._mine)
        else:
            for clouds in source.read(self._mine, (_SAMPLE,)):
                for start in range(0, len(clouds.points), source.batch_size):
                    yield Share(clouds.rows(slice(start, start + source.batch_size)))
        yield from [Share(None)] * (self._steps - len(self._mine))


class _MemoryReader:
    def __init__(self, samples: CloudSet, feed: Feed) -> None:
        self.batch_size, self._device, self._clouds = feed.batch_size, feed.device, samples.clouds
        size = sum(part.nbytes for part in samples.clouds if part is not None)
        if feed.device.type != "cuda" or size < torch.cuda.mem_get_info(feed.device)[0] // 4:
            self._clouds = samples.clouds.to(feed.device)

    def read(self, batches: list[np.ndarray], key: tuple[int, ...]) -> Iterator[Batch]:
        """The clouds of `batches` in order, several batches joined."""
        if batches:
            points = self._clouds.points
            rows = torch.from_numpy(np.concatenate(batches)).to(points.device)
            size = len(batches[0])
            for part in rows.split(size * max(1, _POINTS_AT_ONCE // (size * points.shape[1]))):
                yield self._clouds.rows(part).to(self._device)


_Request = tuple[tuple[int, ...], list[int]]


class _StreamReader:
    def __init__(self, samples: StreamedSet, feed: Feed) -> None:
        self.batch_size, self._device = samples.batch_size or feed.batch_size, feed.device
        self._requests: list[_Request] = []
        workers = feed.num_workers
        self._loader = DataLoader(
            _StreamedBatches(samples, feed.num_classes),
            batch_size=None,
            sampler=self._requests,
            num_workers=workers,
            persistent_workers=workers > 0,
            multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
            worker_init_fn=_leave_interrupts_to_the_trainer,
            pin_memory=feed.device.type == "cuda",
            generator=torch.Generator(),  # or it would draw from torch's global one
        )
        feed.on_exit.callback(self._end_workers)

    def _end_workers(self) -> None:
        # Left to the garbage collector, each would hold the process up for five seconds.
        if (iterator := getattr(self._loader, "_iterator", None)) is not None:
            iterator._shutdown_workers()

    def read(self, batches: list[np.ndarray], key: tuple[int, ...]) -> Iterator[Batch]:
        """The clouds of `batches` in order, a batch at a time."""
        self._requests[:] = [(key, rows.tolist()) for rows in batches]
        for batch in self._loader if batches else ():
            if isinstance(batch, UserError):
                raise batch
            yield batch.to(self._device)


class _StreamedBatches(Dataset):
    def __init__(self, samples: StreamedSet, num_classes: int) -> None:
        self._samples, self._num_classes = samples, num_classes

    def __getitem__(self, request: _Request) -> Batch | UserError:
        key, indices = request
        try:
            drawn = [self._samples.sample(i, np.random.default_rng([*key, i])) for i in indices]
            sizes = {len(sample[0]) for sample in drawn}
            if len(sizes) > 1:
                raise UserError(
                    f"The clouds of a batch must be of one size, got {min(sizes)} and {max(sizes)} "
                    "points. Sample or pad them to data.num_points."
                )
            columns = (c for c in zip(*drawn, strict=True) if c[0] is not None)
            batch = as_batch(*(np.stack(column) for column in columns))
            check_values(batch, self._num_classes, "A sample")
        except UserError as error:
            return error  # raised in a worker, it would arrive wrapped in a traceback
        return batch


def _reader(samples: Samples, feed: Feed) -> _MemoryReader | _StreamReader:
    if isinstance(samples, CloudSet):
        return _MemoryReader(samples, feed)
    return _StreamReader(samples, feed)


def _leave_interrupts_to_the_trainer(worker: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
