"""Callbacks and a plugin that let a run stop anywhere, and resume as if it hadn't."""

import math
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.plugins.io import TorchCheckpointIO

from layerzoo import signals
from layerzoo.callbacks import SeedEachEpoch
from layerzoo.checkpoint.format import read_checkpoint, write_checkpoint
from layerzoo.errors import UserError

_LENGTHS = ("total_steps", "total_iters", "T_max", "steps_per_epoch")


class AtomicCheckpoints(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        write_checkpoint(Path(path), checkpoint)

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        return read_checkpoint(path).contents


class StopOnSignals(Callback):
    """Puts layerzoo's handlers back in place of Lightning's, which can hang."""

    def on_train_start(self, *_: Any, **__: Any) -> None:
        signals.install()

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        signals.check()

    on_sanity_check_start = on_test_start = on_train_start
    on_test_batch_start = on_train_batch_start


class ResumeExactly(SeedEachEpoch):
    """Also keeps a run that has ended at its end, and makes up for scheduler steps that it lacks.

    After its own `max_steps`, Lightning would finish the cut epoch with batches already seen. It
    leaves an epoch's scheduler step out where a limit cut the epoch short, and takes that of a
    scheduler that watches a score only after the checkpoint is saved. After early stopping,
    it would train another epoch, and take the patience from the checkpoint.
    """

    def __init__(self, seed: int, max_steps: int) -> None:
        super().__init__(seed)
        self._max_steps = max_steps
        self._watched: dict[str, float] = {}
        self._lengths: dict[str, Any] = {}

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        trainer.should_stop |= 0 < self._max_steps <= trainer.global_step

    def state_dict(self) -> dict[str, Any]:
        return {"watched": self._watched, "lengths": self._lengths}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._watched, self._lengths = state_dict.get("watched", {}), state_dict.get("lengths", {})

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        """The schedulers fit today's settings, and are about to get the checkpoint's state."""
        found = (vars(config.scheduler) for config in trainer.lr_scheduler_configs)
        lengths = {key: each[key] for each in found for key in _LENGTHS if key in each}
        for key, before in self._lengths.items():
            if lengths.get(key) != before:
                raise UserError(
                    f"The run's scheduler has {key}={before}, and can't go on with "
                    f"{lengths.get(key)}. Keep trainer.max_epochs, trainer.max_steps, and the "
                    "product of data.batch_size, trainer.accumulate_grad_batches and the devices; "
                    f"or start a new run with init_from={trainer.ckpt_path}."
                )
        self._lengths = lengths

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        for stopper in trainer.early_stopping_callbacks:
            if state := checkpoint["callbacks"].get(stopper.state_key):
                state["patience"] = stopper.patience
                trainer.should_stop |= state["wait_count"] >= max(1, stopper.patience)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        plateau = any(config.reduce_on_plateau for config in trainer.lr_scheduler_configs)
        if plateau or trainer.early_stopping_callbacks:
            self._watched = {name: float(value) for name, value in trainer.callback_metrics.items()}
            if results := getattr(module, "training_results", None):  # logged after this hook
                self._watched |= {f"train/{name}": value for name, value in results().items()}

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.on_train_batch_end(trainer)
        for stopper in trainer.early_stopping_callbacks:
            if stopper.monitor in self._watched:
                trainer.should_stop |= _is_past_a_limit(stopper, self._watched[stopper.monitor])
        for config in trainer.lr_scheduler_configs if module.automatic_optimization else ():
            scheduler: Any = config.scheduler
            due = trainer.current_epoch // config.frequency if config.interval == "epoch" else 0
            for _ in range(getattr(scheduler, "last_epoch", due), due):
                if not config.reduce_on_plateau:
                    scheduler.step()
                elif config.monitor in self._watched:
                    scheduler.step(self._watched[config.monitor])


def _is_past_a_limit(stopper: EarlyStopping, score: float) -> bool:
    sign = 1 if stopper.mode == "max" else -1
    limits = (stopper.stopping_threshold, sign), (stopper.divergence_threshold, -sign)
    crossed = any(limit is not None and way * (score - limit) > 0 for limit, way in limits)
    return crossed or (stopper.check_finite and not math.isfinite(score))
