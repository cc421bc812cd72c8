"""Keeps the samples with which a DistributedSampler evens out the ranks from counting twice."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer
from torch.utils.data import DistributedSampler

from layerzoo.data.batches import AnyBatch, Batch


class Repeats:
    """For one validation or test pass."""

    def __init__(self) -> None:
        self._seen: Counter[int] = Counter()

    def remove(self, batch: AnyBatch, trainer: Trainer, index: int) -> AnyBatch | None:
        """What is left of the next batch of loader `index`."""
        loaders = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
        loaders = list(loaders.values()) if isinstance(loaders, Mapping) else loaders
        own = own_samples(loaders[index] if isinstance(loaders, list | tuple) else loaders)
        left = batch.num_clouds if own is None else own - self._seen[index]
        self._seen[index] += batch.num_clouds
        if left >= batch.num_clouds:
            return batch
        return _first_clouds(batch, left) if left > 0 else None


def own_samples(loader: Any) -> int | None:
    """How many of this rank's samples come before the repeats that a DistributedSampler adds."""
    batches = getattr(loader, "batch_sampler", None)
    sampler = getattr(batches, "sampler", getattr(loader, "sampler", None))
    if not isinstance(sampler, DistributedSampler) or batches is None:
        return None
    return len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]


def _first_clouds(batch: AnyBatch, count: int) -> AnyBatch:
    if isinstance(batch, Batch):
        return batch.rows(slice(count))
    end = int(batch.offsets[count])
    return batch._replace(
        points=batch.points[:end],
        labels=batch.labels[: end if batch.labels_per_point else count],
        offsets=batch.offsets[: count + 1],
        features=None if batch.features is None else batch.features[:end],
    )
