"""Small callbacks: signals, seeds, limits, compilation and graphs, the test's progress."""

from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from layerzoo import native
from layerzoo.data.loaders import TORCH_RANDOMNESS, TrainingBatches, derive_seed
from layerzoo.errors import UserError
from layerzoo.signals import StopSignals
from layerzoo.training import report
from layerzoo.training.graphs import GraphedGradients, GraphedLoss
from layerzoo.training.task import Task
from layerzoo.training.trainer_setup import Rank


class StopOnSignals(Callback):
    """Puts layerzoo's handlers back in place of Lightning's, which can hang."""

    def __init__(self, signals: StopSignals) -> None:
        self._signals = signals

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._signals.install()

    def on_test_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._signals.install()

    def on_train_batch_start(self, *_: Any) -> None:
        self._signals.check()

    def on_test_batch_start(self, *_: Any, **__: Any) -> None:
        self._signals.check()


class SeedEachEpoch(Callback):
    """Dropout differs between ranks, and is the same in a resumed run as in an unbroken one."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        key = self._seed, trainer.current_epoch, trainer.global_rank
        torch.manual_seed(derive_seed(TORCH_RANDOMNESS, *key))


class StopAtMaxSteps(Callback):
    """Ends training as `max_time` does, so that a resumed run begins with a new epoch.

    After its own `max_steps`, Lightning would finish the cut epoch with batches already seen.
    """

    def __init__(self, max_steps: int) -> None:
        self._max_steps = max_steps

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        trainer.should_stop |= 0 < self._max_steps <= trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        self.on_train_start(trainer, module)


class KeepScheduleInStep(Callback):
    """Lightning doesn't step the scheduler after an epoch that a limit cut short."""

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        for config in trainer.lr_scheduler_configs:
            for _ in range(config.scheduler.last_epoch, trainer.current_epoch):
                config.scheduler.step()  # type: ignore[call-arg]


class Accelerate(Callback):
    """Applies `trainer.compile` and `trainer.cuda_graphs`, before DDP wraps the task."""

    def __init__(self, task: Task, rank: Rank, batches: TrainingBatches) -> None:
        self._task, self._rank, self._batches = task, rank, batches

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        task, rank, settings = self._task, self._rank, self._rank.settings
        if settings.compile:
            backend = "inductor" if settings.compile is True else settings.compile
            task.step_function = torch.compile(task.step_function, backend=backend)
        if not settings.cuda_graphs or rank.device.type != "cuda":
            return
        obstacles = {
            "synchronised BatchNorm": rank.sync_batchnorm,
            "16-mixed precision": rank.precision == "16-mixed",
            "the reference backend": native.backend(rank.device) != "cuda",
        }
        if obstacle := next((name for name, applies in obstacles.items() if applies), None):
            trainer.print(f"CUDA graphs are off: they don't work with {obstacle}.")
            return
        task.to(rank.device)
        example = next(iter(self._batches))
        needs_autograd = rank.distributed or trainer.accumulate_grad_batches > 1
        graphed = GraphedLoss if needs_autograd else partial(GraphedGradients, clip=task.clip)
        try:
            with trainer.precision_plugin.train_step_context():
                task.step_function = graphed(task.step_function, task, *example)
        except RuntimeError as error:
            if "captur" not in str(error).lower():
                raise
            raise UserError(
                "The step can't be captured in a CUDA graph, usually because the model or the "
                "loss reads a value back from the GPU. Set trainer.cuda_graphs=false."
            ) from error

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._task.step_function = self._task.loss_and_scores  # frees the graph's memory


class ShowTestProgress(Callback):
    def __init__(self, display: report.Display) -> None:
        self._display = display

    def on_test_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._display.begin("Testing", trainer.num_test_batches[0])

    def on_test_batch_end(self, *_: Any, **__: Any) -> None:
        self._display.advance()

    def on_test_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._display.close()
