"""Randomness that a resumed run repeats."""

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from layerzoo.data.loaders import TORCH_RANDOMNESS, derive_seed


class SeedEachEpoch(Callback):
    """Dropout differs between ranks, and is the same in a resumed run as in an unbroken one."""

    def __init__(self, seed: int = 0) -> None:
        self._seed = seed

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        key = self._seed, trainer.current_epoch, trainer.global_rank
        torch.manual_seed(derive_seed(TORCH_RANDOMNESS, *key))
