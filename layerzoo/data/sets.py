"""What a data source hands to the trainer."""

import functools
import os
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, ParamSpec

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset

from layerzoo.data.batches import IGNORE, Batch, as_batch, check_values, parts_of
from layerzoo.recording import record_call

__all__ = ["IGNORE", "Batch", "as_batch", "check_values"]

Arguments = ParamSpec("Arguments")
TargetKind = Literal["values", "normals", "displacements", "points"]


class CloudSet(Dataset):
    """S clouds in memory, from arrays or tensors. `CloudDataModule` keeps them on the device.

    `points` is (S, N, 3) and `features` (S, N, C). `labels` are class indices (S,) or (S, N), or
    float targets: numbers (S,) or (S, T), values (S, N, T) for each point, or clouds (S, M, 3).
    `names` stand beside the samples in a run's predictions.csv.
    """

    def __init__(
        self, points: Any, labels: Any = None, features: Any = None, *, names: Sequence[str] = ()
    ) -> None:
        self.clouds, self.names = as_batch(points, labels, features), list(names)
        if self.names and len(self.names) != len(self):
            raise ValueError(f"names has {len(self.names)} entries, for {len(self)} clouds")

    def __len__(self) -> int:
        return len(self.clouds.points)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, ...]:
        return tuple(part[index] for part in self.clouds if part is not None)


class StreamedSet(Dataset, ABC):
    """Samples made on demand, in `data.num_workers` processes: crops of large scenes, say."""

    batch_size: int | None = None
    """Replaces `data.batch_size` for this set; 1 lets its samples differ in size."""

    @abstractmethod
    def __len__(self) -> int:
        """Samples in an epoch."""

    @abstractmethod
    def sample(self, index: int, rng: np.random.Generator) -> tuple[Any, ...]:
        """`(points, labels)` or `(points, labels, features)` of one cloud.

        Draw all randomness from `rng`: it is keyed on the seed, the epoch and `index` in training,
        and on `index` alone in evaluation, which makes runs repeatable and resumable.
        """

    def __getitem__(self, index: int) -> tuple[torch.Tensor, ...]:
        """For a DataLoader of your own. The randomness is torch's."""
        if not 0 <= index < len(self):
            raise IndexError(index)
        sample = self.sample(index, np.random.default_rng(int(torch.randint(2**62, ()))))
        cloud = as_batch(*(np.array(part)[None] for part in sample if part is not None))
        return tuple(part[0] for part in cloud if part is not None)


Samples = CloudSet | StreamedSet

EvaluationSamples = Dataset | Sequence[Any]
"""A sequence's items go to the task one by one, as whole scenes do, unless they are clouds."""


@dataclass
class Splits:
    """The result of a data source: the function that a `data` config names as its `_target_`.

    A set is a `CloudSet`, a `StreamedSet`, or any Dataset of `(points, labels[, features])` or of
    mappings with those keys.
    """

    train: Dataset | None
    """None will do when the source was called with `test_only=True`."""
    test: EvaluationSamples
    class_names: list[str] = field(default_factory=list)
    val: EvaluationSamples | None = None
    task: str = "classification"
    """What `task=auto` means for this data."""
    preprocessing: dict[str, Any] = field(default_factory=dict)
    """Plain values that inference needs to prepare a new cloud. Checkpoints keep them."""
    class_counts: list[int] | None = None
    """Training labels per class, for `loss.weight=balanced`. Counted for a `CloudSet`."""
    feature_names: list[str] = field(default_factory=list)
    """Of the features' columns, for `data.vector_fields`."""
    target_kind: TargetKind | None = None
    """How float labels (..., 3) follow the transforms of the points: "values" stay as they are.
    None means "points" for reconstruction, and otherwise "values"."""
    source: dict[str, Any] | None = field(default=None, compare=False)
    """The call that made these splits, with which `layerzoo evaluate` finds the test set again."""


def data_source(load: Callable[Arguments, Splits]) -> Callable[Arguments, Splits]:
    """A decorator: the splits know the call that made them."""

    @functools.wraps(load)
    def recorded(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Splits:
        splits = load(*args, **kwargs)
        if call := record_call(load, *args, **kwargs):
            paths = {k: os.path.abspath(call[k]) for k in ("root", "cache_dir") if call.get(k)}
            kept = {k: v for k, v in call.items() if k not in ("preprocessing", "test_only")}
            splits.source = {**kept, **paths}
        return splits

    return recorded


def as_samples(given: Any) -> Any:
    """Any indexed set of clouds as one of `Samples`. Other sets stay as they are."""
    if given is None or isinstance(given, Samples | IterableDataset):
        return given
    if isinstance(given, Sequence) and not isinstance(given, Dataset):
        first = given[0] if given else None
        if isinstance(first, Batch) or not isinstance(first, tuple | list | dict):
            return given
    return _SeededDataset(given)


class _SeededDataset(StreamedSet):
    """Whichever global generator a Dataset draws from, its samples are as repeatable as ours."""

    def __init__(self, dataset: Any) -> None:
        self._dataset, self.names = dataset, getattr(dataset, "names", ())

    def __len__(self) -> int:
        return len(self._dataset)

    def sample(self, index: int, rng: np.random.Generator) -> tuple[Any, ...]:
        seed = int(rng.integers(2**32))
        states = random.getstate(), np.random.get_state(), torch.get_rng_state()
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        try:
            return parts_of(self._dataset[index])
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
            torch.set_rng_state(states[2])
