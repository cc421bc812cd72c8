from contextlib import ExitStack

import pytest
import torch

from layerzoo.data import StreamedSet
from layerzoo.data.loaders import Feed, TrainingBatches


class Noise(StreamedSet):
    def __len__(self):
        return 6

    def sample(self, index, rng):
        return rng.random((4, 3)), index % 2


def epoch_of(batches):
    return torch.stack([batch.points for batch in batches])


@pytest.mark.parametrize("workers", [0, 1])
def test_reading_ahead_gives_each_epoch_its_own_batches(workers):
    def batches(workers):
        feed = Feed(torch.device("cpu"), 2, 2, on_exit, workers)
        return TrainingBatches(Noise(), feed, lambda batch, _: batch, 0, lambda: epoch)

    epoch = 0
    with ExitStack() as on_exit:
        kept = batches(workers)
        for epoch in (0, 1, 1, 5, 6):
            if epoch == 6:
                next(iter(kept))  # an epoch that is cut short
            found = epoch_of(kept)
            assert len(found) == 3
            assert torch.equal(found, epoch_of(batches(0)))
