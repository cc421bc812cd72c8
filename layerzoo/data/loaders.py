"""Batches for one rank, on its device. Order and randomness follow from the seed and the epoch."""

import functools
import itertools
import math
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from layerzoo.data.batches import AnyBatch, collate, pack
from layerzoo.data.sets import CloudSet, Samples, StreamedSet
from layerzoo.errors import UserError

# Clouds in memory are gathered and augmented this many points at a time, so that a step launches
# no kernel for its data.
_POINTS_AT_ONCE = 2**20
_ORDER, _AUGMENTATION, _SAMPLE, TORCH_RANDOMNESS = range(4)

BatchTransform = Callable[[Any, torch.Generator], Any]
_Prepare = Callable[[Any], Any]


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
    packed: bool = False
    joins_batches: bool = True
    """Whether the transforms may get several batches as one."""
    takes_none: bool = True
    """Whether the module's evaluation steps skip a batch that is None."""


class TrainingBatches:
    """An epoch's shuffled samples, dealt to the ranks. The last, partial batch is dropped."""

    def __init__(
        self,
        samples: Samples,
        feed: Feed,
        transform: BatchTransform,
        seed: int,
        current_epoch: Callable[[], int],
    ) -> None:
        self._reader = _reader(samples, feed)
        self._count, self._feed, self._transform = len(samples), feed, transform
        self._seed, self._current_epoch = seed, current_epoch
        # A set smaller than one batch still gives a step, with the two rows that BatchNorm needs.
        self._size = min(self._reader.batch_size, max(2, self._count // feed.world_size))

    def __len__(self) -> int:
        return max(1, self._count // (self._size * self._feed.world_size))

    def __iter__(self) -> Iterator[AnyBatch]:
        epoch = self._current_epoch()
        transform = _seeded(self._transform, self._feed, self._seed, epoch)
        for number, batch in enumerate(self._reader.read(*self._plan(epoch), transform), 1):
            # So that the next epoch's first step needn't wait for the workers.
            if number == len(self) and isinstance(self._reader, _StreamReader):
                self._reader.begin(*self._plan(epoch + 1))
            yield batch

    def _plan(self, epoch: int) -> tuple[list[np.ndarray], tuple[int, ...]]:
        feed, seed = self._feed, self._seed
        order = np.random.default_rng([_ORDER, seed, epoch]).permutation(self._count)
        mine = np.resize(order, (len(self), feed.world_size, self._size))[:, feed.rank]
        return list(mine), (_SAMPLE, seed, epoch)


class EvaluationBatches:
    """Every sample once, on one rank.

    Whole batches are dealt out, so they are the same on any number of ranks. A rank left short
    stays in step with the others: it gets None, or unless `feed.takes_none` a batch again.
    """

    def __init__(self, samples: Samples | Sequence[Any], feed: Feed) -> None:
        self._source = _reader(samples, feed) if isinstance(samples, Samples) else samples
        size = 1 if isinstance(self._source, Sequence) else self._source.batch_size
        batches = np.split(np.arange(len(samples)), range(size, len(samples), size))
        self._steps = math.ceil(len(batches) / feed.world_size)
        self._mine = batches[feed.rank :: feed.world_size]
        if not feed.takes_none:
            self._mine += batches[-1:] * (self._steps - len(self._mine))

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[Any]:
        if isinstance(self._source, Sequence):
            yield from (self._source[int(rows[0])] for rows in self._mine)
        else:
            yield from self._source.read(self._mine, (_SAMPLE,), lambda batch: batch)
        yield from [None] * (self._steps - len(self._mine))


class IteratedBatches:
    """An IterableDataset in its own order. Every rank reads all of it, and keeps its share."""

    def __init__(
        self,
        samples: IterableDataset,
        feed: Feed,
        training: tuple[BatchTransform, int, Callable[[], int]] | None = None,
    ) -> None:
        self._feed, self._training = feed, training
        self._loader = DataLoader(
            samples,
            feed.batch_size,
            drop_last=training is not None,
            num_workers=feed.num_workers,
            collate_fn=functools.partial(collate, num_classes=feed.num_classes, packed=feed.packed),
        )

    def __iter__(self) -> Iterator[AnyBatch | None]:
        feed, batches, transform = self._feed, iter(self._loader), None
        if self._training:
            unseeded, seed, current_epoch = self._training
            transform = _seeded(unseeded, feed, seed, current_epoch())
        while turn := list(itertools.islice(batches, feed.world_size)):
            batch = turn[feed.rank % len(turn)].to(feed.device)
            if not transform:
                yield None if feed.rank >= len(turn) and feed.takes_none else batch
            elif len(turn) == feed.world_size:
                yield transform(batch)


def _seeded(transform: BatchTransform, feed: Feed, seed: int, epoch: int) -> _Prepare:
    generator = torch.Generator(feed.device)
    generator.manual_seed(derive_seed(_AUGMENTATION, seed, epoch, feed.rank))
    return lambda batch: transform(batch, generator)


class _MemoryReader:
    def __init__(self, samples: CloudSet, feed: Feed) -> None:
        self.batch_size, self._feed, self._clouds = feed.batch_size, feed, samples.clouds
        size = sum(part.nbytes for part in samples.clouds if part is not None)
        if feed.device.type != "cuda" or size < torch.cuda.mem_get_info(feed.device)[0] // 4:
            self._clouds = samples.clouds.to(feed.device)

    def read(
        self, batches: list[np.ndarray], key: tuple[int, ...], prepare: _Prepare
    ) -> Iterator[AnyBatch]:
        if not batches:
            return
        feed, points, size = self._feed, self._clouds.points, len(batches[0])
        rows = torch.from_numpy(np.concatenate(batches)).to(points.device)
        if feed.packed or not feed.joins_batches:
            for part in rows.split(size):
                clouds = self._clouds.rows(part).to(feed.device)
                yield prepare(pack(clouds) if feed.packed else clouds)
            return
        for part in rows.split(size * max(1, _POINTS_AT_ONCE // (size * points.shape[1]))):
            clouds = prepare(self._clouds.rows(part).to(feed.device))
            for start in range(0, len(part), size):
                yield clouds.rows(slice(start, start + size))


_Request = tuple[tuple[int, ...], list[int]]


class _StreamReader:
    def __init__(self, samples: StreamedSet, feed: Feed) -> None:
        self.batch_size, self._device = samples.batch_size or feed.batch_size, feed.device
        self._requests: list[_Request] = []
        self._begun: Iterator[AnyBatch | UserError] | None = None
        workers = feed.num_workers
        self._loader = DataLoader(
            _StreamedBatches(samples, feed.num_classes, feed.packed),
            batch_size=None,
            sampler=self._requests,
            collate_fn=_in_one_block if workers and feed.device.type == "cuda" else None,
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

    def begin(self, batches: list[np.ndarray], key: tuple[int, ...]) -> None:
        """Set the workers going, unless they are at these batches already."""
        requests = [(key, rows.tolist()) for rows in batches]
        if self._begun is None or requests != self._requests:
            self._requests[:] = requests
            self._begun = iter(self._loader if batches else ())

    def read(
        self, batches: list[np.ndarray], key: tuple[int, ...], prepare: _Prepare
    ) -> Iterator[AnyBatch]:
        self.begin(batches, key)
        begun, self._begun = self._begun, None
        for batch in itertools.islice(begun or (), len(batches)):
            if isinstance(batch, UserError):
                raise batch
            yield prepare(batch.to(self._device))


class _StreamedBatches(Dataset):
    def __init__(self, samples: StreamedSet, num_classes: int, packed: bool) -> None:
        self._samples, self._num_classes, self._packed = samples, num_classes, packed

    def __getitem__(self, request: _Request) -> AnyBatch | UserError:
        key, indices = request
        try:
            drawn = [self._samples.sample(i, np.random.default_rng([*key, i])) for i in indices]
            return collate(drawn, self._num_classes, packed=self._packed)
        except UserError as error:
            return error  # raised in a worker, it would arrive wrapped in a traceback


def _in_one_block(batch: Any) -> AnyBatch | UserError:
    """Each block that a worker sends costs the trainer a handshake, which holds up its step."""
    if isinstance(batch, UserError):
        return batch
    parts = {name: part for name, part in batch._asdict().items() if part is not None}
    words = [math.ceil(part.nbytes / 8) for part in parts.values()]
    rooms = torch.empty(sum(words), dtype=torch.int64).split(words)
    for (name, part), room in zip(parts.items(), rooms, strict=True):
        parts[name] = room.view(part.dtype)[: part.numel()].view(part.shape).copy_(part)
    return batch._replace(**parts)


def _reader(samples: Samples, feed: Feed) -> _MemoryReader | _StreamReader:
    if isinstance(samples, CloudSet):
        return _MemoryReader(samples, feed)
    return _StreamReader(samples, feed)


def _leave_interrupts_to_the_trainer(worker: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
