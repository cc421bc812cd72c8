"""Sets Lightning to work on one rank: the fit and the test."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import Logger

from layerzoo import native
from layerzoo.checkpoint import Checkpoint
from layerzoo.checkpoint.components import Spec, factory, is_switched_off
from layerzoo.data.loaders import EvaluationBatches, Feed, TrainingBatches
from layerzoo.data.sets import EvaluationSamples, Splits
from layerzoo.errors import UserError
from layerzoo.signals import StopSignals
from layerzoo.training import report
from layerzoo.training.callbacks import (
    Accelerate,
    KeepScheduleInStep,
    SeedEachEpoch,
    ShowTestProgress,
    StopAtMaxSteps,
    StopOnSignals,
)
from layerzoo.training.data_setup import DataSettings
from layerzoo.training.optimization import make_optimizers
from layerzoo.training.recorder import Recorder
from layerzoo.training.remedies import remedy_for
from layerzoo.training.resuming import resume_note
from layerzoo.training.run_folder import Config, RunFolder
from layerzoo.training.task import Task
from layerzoo.training.trainer_setup import Rank, allow_tf32
from layerzoo.training.world import World


class Session:
    """What training and testing share on one rank."""

    def __init__(self, config: Config, world: World, signals: StopSignals) -> None:
        self._config, self._data = config, DataSettings.of(config["data"])
        self._on_exit = contextlib.ExitStack()
        self._stop = StopOnSignals(signals)
        self.rank = Rank(config["trainer"], world)
        bar = self.rank.settings.enable_progress_bar
        self.display = report.Display(silent=world.rank > 0, bar=bar)

    @contextlib.contextmanager
    def running(self) -> Iterator["Session"]:
        try:
            with self.rank.running(), self._on_exit:
                yield self
        except Exception as error:
            if remedy := remedy_for(error, self._config):
                raise UserError(remedy) from error
            raise
        finally:
            self.display.close()

    def prepare_fit(
        self,
        task: Task,
        splits: Splits,
        recorder: Recorder,
        folder: RunFolder,
        resumed: Checkpoint | None,
    ) -> Callable[[], None]:
        """Check the rest of the config, and return the function that trains."""
        config, rank, feed = self._config, self.rank, self._feed(task)
        assert splits.train is not None
        batches = TrainingBatches(
            splits.train,
            feed,
            self._data.augmentation(),
            config["seed"],
            lambda: trainer.current_epoch,
        )
        validation = None if splits.val is None else EvaluationBatches(splits.val, feed)
        callbacks: list[Callback] = [
            self._stop,
            SeedEachEpoch(config["seed"]),
            StopAtMaxSteps(rank.settings.max_steps),
            KeepScheduleInStep(),
            Accelerate(task, rank, batches),
            recorder,
        ]
        trainer = rank.trainer(callbacks, _logger(config["logger"], folder))
        epochs = _planned_epochs(trainer, len(batches), rank.settings.max_steps)
        # Under a loss scaler, a fused optimizer would hand scaled gradients to the clipping.
        fused = rank.device.type == "cuda" and rank.precision != "16-mixed"
        optimizers = functools.partial(
            make_optimizers, task, config["optimizer"], config["scheduler"], epochs=epochs
        )
        optimizers(fused=False)  # a mistake shows before the run folder is touched
        task.make_optimizers = functools.partial(optimizers, fused=fused)
        if resumed:
            self.display.say(resume_note(resumed, config))

        def fit() -> None:
            _open(trainer.logger)
            self.display.say(_opening(config, task, splits, rank, folder))
            if rank.device.type == "cuda":
                torch.cuda.reset_peak_memory_stats(rank.device)
            with allow_tf32(rank.settings.tf32 and rank.device.type == "cuda"):
                trainer.fit(task, batches, validation, ckpt_path=resumed.path if resumed else None)

        return fit

    def test(self, task: Task, samples: EvaluationSamples) -> dict[str, Any]:
        trainer = self.rank.trainer([self._stop, ShowTestProgress(self.display)])
        task.results = {}
        with allow_tf32(False):
            trainer.test(task, EvaluationBatches(samples, self._feed(task)), verbose=False)
        return {
            "test": task.results,
            "backend": native.backend(self.rank.device),
            "parameters": _count_parameters(task),
        }

    def _feed(self, task: Task) -> Feed:
        data, world, classes = self._data, self.rank.world, len(task.description.class_names)
        return Feed(
            self.rank.device,
            data.batch_size,
            classes,
            self._on_exit,
            data.num_workers,
            world.rank,
            world.size,
        )


def _logger(spec: Spec, folder: RunFolder) -> Logger | None:
    if is_switched_off("logger", spec):
        return None
    offered = {} if "save_dir" in spec else {"save_dir": str(folder.path)}
    try:
        return factory("logger", spec, offered=offered)()
    except ImportError as error:
        raise UserError(
            f"{spec['_target_']} needs a package that is missing. For TensorBoard: "
            "pip install tensorboard"
        ) from error


def _open(logger: Logger | None) -> None:
    """Loggers take any key, and hand the unknown ones to a writer that they make on first use."""
    try:
        getattr(logger, "experiment", None)
    except TypeError as error:
        raise UserError(f"logger: {error}.") from error


def _planned_epochs(trainer: Trainer, batches: int, max_steps: int) -> int:
    """Where the schedule ends."""
    limit = trainer.limit_train_batches
    batches = min(batches, limit) if isinstance(limit, int) else int(batches * limit)
    if batches < 1 or 0 in (trainer.max_epochs, max_steps):
        raise UserError(
            "These trainer settings leave no step to train. To test a checkpoint, use "
            "`layerzoo evaluate`."
        )
    steps = math.ceil(batches / trainer.accumulate_grad_batches)
    limits = trainer.max_epochs or -1, math.ceil(max_steps / steps)
    return min((limit for limit in limits if limit > 0), default=1000)


def _opening(config: Config, task: Task, splits: Splits, rank: Rank, folder: RunFolder) -> str:
    groups = ("data", "model", "layer", "loss", "optimizer")
    choices = " ".join(f"{g}={config['choices'][g]}" for g in groups if config["choices"].get(g))
    parts = {"training": splits.train, "validation": splits.val, "test": splits.test}
    sizes = ", ".join(f"{len(part):,} {name}" for name, part in parts.items() if part is not None)
    device = torch.cuda.get_device_name(rank.device) if rank.device.type == "cuda" else rank.device
    return (
        f"{task.description.task.capitalize()}: {choices}\n"
        f"{_count_parameters(task):,} parameters; {sizes} samples; "
        f"{rank.world.size} × {device}, {rank.precision}\n"
        f"Run folder: {folder.path}"
    )


def _count_parameters(task: Task) -> int:
    return sum(parameter.numel() for parameter in task.model.parameters())
