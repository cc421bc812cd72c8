"""A validation set taken from the training set."""

from typing import Any

import numpy as np
import torch

from layerzoo.data.sets import CloudSet, Samples, StreamedSet
from layerzoo.errors import UserError


def hold_out(samples: Samples, fraction: float, seed: int) -> tuple[Samples, Samples]:
    """Split into (training, validation), in proportion per class where clouds have one label."""
    count = max(1, round(fraction * len(samples)))
    if count >= len(samples):
        raise UserError(
            f"data.val_fraction={fraction} leaves none of the {len(samples)} samples for training. "
            "Lower it."
        )
    order = np.random.default_rng(seed).permutation(len(samples))
    if isinstance(samples, CloudSet) and samples.clouds.labels.ndim == 1:
        order = order[np.argsort(samples.clouds.labels.cpu().numpy()[order], kind="stable")]
    held = np.zeros(len(samples), dtype=bool)
    held[order[((np.arange(count) + 0.5) * len(samples) / count).astype(int)]] = True
    return _subset(samples, np.flatnonzero(~held)), _subset(samples, np.flatnonzero(held))


def _subset(samples: Samples, rows: np.ndarray) -> Samples:
    if isinstance(samples, CloudSet):
        return CloudSet(*samples.clouds.rows(torch.from_numpy(rows)))
    return _StreamedSubset(samples, rows)


class _StreamedSubset(StreamedSet):
    def __init__(self, samples: StreamedSet, rows: np.ndarray) -> None:
        self._samples, self._rows, self.batch_size = samples, rows, samples.batch_size

    def __len__(self) -> int:
        return len(self._rows)

    def sample(self, index: int, rng: np.random.Generator) -> tuple[Any, ...]:
        return self._samples.sample(int(self._rows[index]), rng)
