"""One rank's part in a training run or an evaluation."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import seed_everything

from layerzoo.checkpoint import read_checkpoint
from layerzoo.data.sets import Samples
from layerzoo.errors import UserError
from layerzoo.signals import StopSignals
from layerzoo.storage import unwritable
from layerzoo.training import report, resuming
from layerzoo.training.data_setup import first_cloud, load_splits, with_classes
from layerzoo.training.recorder import Recorder
from layerzoo.training.run_folder import Config, RunFolder, to_json
from layerzoo.training.session import Session
from layerzoo.training.task import Task
from layerzoo.training.task_setup import build_task, describe, start_from
from layerzoo.training.world import World


@dataclass(frozen=True)
class Evaluation:
    checkpoint: Path
    config: Config
    trust: list[str]
    as_json: bool


def train(config: Config, world: World, signals: StopSignals) -> None:
    """Train, test and fill the run folder, which rank 0's `output_dir` names."""
    with Session(config, world, signals).running() as session:
        folder = RunFolder(Path(session.rank.from_first(config["output_dir"])))
        goes_on = session.rank.from_first(bool(config["resume"]) and folder.last.exists())
        resumed = read_checkpoint(folder.last) if goes_on else None
        if resumed:
            resuming.check_same_settings(resumed, config)
        seed_everything(config["seed"] % 2**32, verbose=False)
        stored = resumed.description.preprocessing if resumed else None
        splits = load_splits(config["data"], preprocessing=stored)
        assert splits.train is not None
        task = build_task(describe(config, splits, first_cloud(splits.train)))
        if resumed:
            resuming.check_same_model(resumed, task)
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
    with Session(config, world, signals).running() as session:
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
        session.display.say(to_json(result).rstrip() if job.as_json else report.summary(result))
        if folder and world.rank == 0:
            _save_results(task, folder, result)


def _check_features(samples: Samples, expected: int) -> None:
    features = first_cloud(samples).features
    found = 0 if features is None else features.shape[2]
    if found != expected:
        raise UserError(f"The model takes {expected} features a point, and the data has {found}.")


def _save_results(task: Task, folder: RunFolder, result: dict[str, Any]) -> None:
    folder.write_result(result)
    if not result["test"]:  # trainer.limit_test_batches=0
        return
    try:
        task.save_artifacts(folder.path)
    except OSError as error:
        raise unwritable(folder.path, error) from error
