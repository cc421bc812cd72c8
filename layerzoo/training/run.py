"""One rank's part in a training run or an evaluation."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer, seed_everything
from lightning.pytorch.loggers import Logger

from layerzoo import native
from layerzoo.data.loaders import EvaluationBatches, Feed, TrainingBatches
from layerzoo.data.sets import EvaluationSamples, Samples, Splits
from layerzoo.errors import UserError
from layerzoo.training import report
from layerzoo.training.callbacks import (
    Accelerate,
    KeepScheduleInStep,
    SeedEachEpoch,
    ShowTestProgress,
    StopAtMaxSteps,
    StopOnSignals,
)
from layerzoo.training.checkpoint import Checkpoint, read_checkpoint
from layerzoo.training.components import Spec, factory, is_switched_off
from layerzoo.training.data_setup import DataSettings, first_cloud, load_splits, with_classes
from layerzoo.training.optimization import make_optimizers
from layerzoo.training.recorder import Recorder
from layerzoo.training.run_folder import Config, RunFolder, to_json
from layerzoo.training.stopping import StopSignals
from layerzoo.training.storage import unwritable
from layerzoo.training.task import Task
from layerzoo.training.task_setup import build_task, describe, start_from
from layerzoo.training.trainer_setup import Rank, allow_tf32
from layerzoo.training.world import World


@dataclass(frozen=True)
class Evaluation:
    checkpoint: Path
    config: Config
    trust: list[str]
    as_json: bool


def train(config: Config, world: World, signals: StopSignals) -> None:
    """Train, test and fill the run folder, which rank 0's `output_dir` names."""
    with _Session(config, world, signals).running() as session:
        folder = RunFolder(Path(session.rank.from_first(config["output_dir"])))
        goes_on = session.rank.from_first(bool(config["resume"]) and folder.last.exists())
        resumed = read_checkpoint(folder.last) if goes_on else None
        seed_everything(config["seed"] % 2**32, verbose=False)
        stored = resumed.description.preprocessing if resumed else None
        splits = load_splits(config["data"], preprocessing=stored)
        assert splits.train is not None
        task = build_task(describe(config, splits, first_cloud(splits.train)))
        if resumed:
            _check_resumable(resumed, task)
        elif config["init_from"]:
            session.display.say(start_from(read_checkpoint(config["init_from"]), task))

        recorder = Recorder(task, folder, session.display, session.rank.settings.log_every_n_steps)
        fit = session.prepare_fit(task, splits, recorder, folder, resumed)
        with folder.claim(config) if world.rank == 0 else contextlib.nullcontext():
            fit()
            tested = folder.best if recorder.best else folder.last
            if recorder.best and world.rank == 0:  # Lightning hands the weights to the others
                task.load_state_dict(read_checkpoint(tested).contents["state_dict"])
            result = session.test(task, splits.test)
            if world.rank == 0:
                result["checkpoint"] = tested.relative_to(folder.path).as_posix()
                result |= {"epochs": len(recorder.rows), **recorder.costs()}
                if recorder.best:
                    result |= {"val": recorder.best["val"], "best_epoch": recorder.best["epoch"]}
                if recorder.rows:
                    report.write_metrics(folder, recorder.rows)
                    report.plot_curves(folder, recorder.rows, task.monitor)
                _save_results(task, folder, result)
                session.display.say(f"{report.summary(result)}\nSaved in {folder.path}")


def evaluate(job: Evaluation, world: World, signals: StopSignals) -> None:
    config = job.config
    folder = RunFolder(Path(config["output_dir"])) if config["output_dir"] else None
    if folder and world.rank == 0 and folder.holds_run():
        raise UserError(f"{folder.path} already holds results. Choose another output_dir.")
    with _Session(config, world, signals).running() as session:
        checkpoint = read_checkpoint(job.checkpoint)
        description = checkpoint.description
        task = build_task(description, job.trust)
        checkpoint.restore(task.model)
        if isinstance(task.loss, torch.nn.Module):
            checkpoint.restore(task.loss, "loss")
        splits = load_splits(
            config["data"],
            preprocessing=description.preprocessing,
            test_only=True,
            trust=[*job.trust, config["data"]["_target_"]],
        )
        if task.labels_per_point is not None:
            splits = with_classes(splits, description.class_names)
        if isinstance(splits.test, Samples):
            _check_features(splits.test, description.in_features)
        result = {**session.test(task, splits.test), "checkpoint": str(checkpoint.path)}
        if folder and world.rank == 0:
            _save_results(task, folder, result)
        session.display.say(to_json(result).rstrip() if job.as_json else report.summary(result))


class _Session:
    """What training and testing share on one rank."""

    def __init__(self, config: Config, world: World, signals: StopSignals) -> None:
        self._config, self._data = config, DataSettings.of(config["data"])
        self._on_exit = contextlib.ExitStack()
        self._stop = StopOnSignals(signals)
        self.rank = Rank(config["trainer"], world)
        bar = self.rank.settings.enable_progress_bar
        self.display = report.Display(silent=world.rank > 0, bar=bar)

    @contextlib.contextmanager
    def running(self) -> Iterator["_Session"]:
        try:
            with self.rank.running(), self._on_exit:
                yield self
        except (RuntimeError, MemoryError) as error:
            signs = ("out of memory", "can't allocate memory", "_ALLOC_FAILED")
            if not isinstance(error, MemoryError) and not any(s in str(error) for s in signs):
                raise
            on_gpu = isinstance(error, torch.OutOfMemoryError) or "CU" in str(error)
            raise UserError(
                f"The {'GPU' if on_gpu else 'machine'} ran out of memory. Lower data.batch_size "
                f"(now {self._data.batch_size}; trainer.accumulate_grad_batches makes up for it) "
                f"or data.num_points (now {self._data.num_points}), or set "
                "trainer.precision=bf16-mixed."
            ) from error
        except ValueError as error:
            if "more than 1 value per channel" not in str(error):
                raise
            raise UserError(
                "BatchNorm can't train on one value a channel. Set data.batch_size to 2 or more."
            ) from error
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
            self.display.say(_resume_note(resumed, config))

        def fit() -> None:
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


def _check_resumable(checkpoint: Checkpoint, task: Task) -> None:
    before, now = checkpoint.description, task.description
    if (before.class_names, before.in_features) != (now.class_names, now.in_features):
        raise UserError(
            f"The data's classes or features have changed since {checkpoint.path} was saved. "
            f"Start a new run with init_from={checkpoint.path}."
        )
    checkpoint.restore(task.model)


def _resume_note(checkpoint: Checkpoint, config: Config) -> str:
    done, planned = checkpoint.contents["epoch"] + 1, config["trainer"].get("max_epochs")
    if planned is not None and 0 <= planned < done:
        raise UserError(f"trainer.max_epochs={planned}, but the run has done {done}. Raise it.")
    note = f"Resuming after epoch {done}."
    changed = planned != checkpoint.description.config["trainer"].get("max_epochs")
    if changed and config["scheduler"].get("epochs", 0) is None:
        note += f" From here the learning rate follows the schedule for {planned} epochs."
    return note


def _check_features(samples: Samples, expected: int) -> None:
    features = first_cloud(samples).features
    found = 0 if features is None else features.shape[2]
    if found != expected:
        raise UserError(f"The model takes {expected} features a point, and the data has {found}.")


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


def _save_results(task: Task, folder: RunFolder, result: dict[str, Any]) -> None:
    folder.write_result(result)
    try:
        task.save_artifacts(folder.path)
    except OSError as error:
        raise unwritable(folder.path, error) from error
