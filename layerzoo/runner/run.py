"""One rank's part in a training run or an evaluation."""

import contextlib
from collections.abc import Iterator, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer, seed_everything
from lightning.pytorch.utilities.model_helpers import is_overridden

from layerzoo import callbacks, native
from layerzoo.callbacks.curves import bare_name, figures, numbers
from layerzoo.callbacks.divergence import Diverged
from layerzoo.checkpoint import Checkpoint, Description, read_checkpoint
from layerzoo.checkpoint.components import Trust, build_loss, build_model, factory, locate
from layerzoo.errors import UserError, suggest
from layerzoo.runner import resuming
from layerzoo.runner.data_setup import Data, load_data
from layerzoo.runner.display import Display, summary
from layerzoo.runner.fine_tuning import start_from
from layerzoo.runner.loggers import build_loggers, close_loggers, open_loggers
from layerzoo.runner.monitor import Monitor, mode_of, monitor_of
from layerzoo.runner.optimizer_setup import build_optimizer, build_schedule, try_out
from layerzoo.runner.recorder import Recorder
from layerzoo.runner.remedies import remedy_for
from layerzoo.runner.run_folder import Config, RunFolder, to_json
from layerzoo.runner.safeguards import KeepScheduleInStep, StopAtMaxSteps, StopOnSignals
from layerzoo.runner.task_setup import build_task, describe, takes, task_class
from layerzoo.runner.trainer_setup import Rank, allow_tf32
from layerzoo.runner.world import World
from layerzoo.signals import StopSignals
from layerzoo.tasks import Task

_TRAINING_LOSS = Monitor("train/loss", "min")


@dataclass(frozen=True)
class Evaluation:
    checkpoint: Path
    config: Config
    trust: list[str]
    as_json: bool


def train(job: tuple[Config, str | None], world: World, signals: StopSignals) -> None:
    """Train, test and fill the run folder, which rank 0's `output_dir` names.

    With the config comes None, or for a sweeper that needs the score "min", "max" or "any".
    """
    config, sweeper_mode = job
    with _running(config, world) as (rank, display):
        folder = RunFolder(Path(rank.from_first(config["output_dir"])))
        goes_on = rank.from_first(bool(config["resume"]) and folder.last.exists())
        resumed = read_checkpoint(folder.last) if goes_on else None
        if resumed:
            resuming.check_same_settings(resumed, config)
        seed_everything(config["seed"] % 2**32, verbose=False)
        data = load_data(
            config["data"],
            model=locate("model", config["model"]),
            seed=config["seed"],
            votes=config["votes"],
            preprocessing=resumed.description.preprocessing if resumed else None,
            prepares=world.local_rank == 0,
        )
        choice = data.task if config["task"] == "auto" else config["task"]
        description = describe(config, data, task_class(choice))
        monitor = _monitor(config, data, task_class(choice), sweeper_mode)
        task = _build(config, choice, description, monitor or _TRAINING_LOSS, rank, display)
        model = getattr(task, "model", task)
        if resumed:
            resuming.check_same_data(resumed, description)
            if model is not task:
                resumed.restore(model)
            display.say(resuming.resume_note(resumed, config))
        elif config["init_from"]:
            display.say(start_from(config["init_from"], model, description))

        settings, is_trial = rank.settings, bool(config["trainer"].get("fast_dev_run"))
        saves = settings.enable_checkpointing and not is_trial
        recorder = Recorder(
            folder,
            description,
            monitor,
            display.say,
            saves=saves,
            seconds_apart=settings.checkpoint_seconds,
        )
        chosen = _callbacks(config, monitor or _TRAINING_LOSS, rank)
        reports = [] if is_trial else _reports(folder)
        trainer = rank.trainer(
            [StopOnSignals(signals), *chosen, display, *reports, recorder],
            build_loggers(config["logger"], folder, chosen),
            folder.path,
        )
        writes = world.rank == 0 and not is_trial
        with folder.claim(config) if writes else contextlib.nullcontext():
            open_loggers(trainer.loggers, description.config)
            display.say(_opening(description, data, task, rank, folder))
            with allow_tf32(settings.tf32 and rank.device.type == "cuda"):
                trainer.fit(
                    task, datamodule=data.module, ckpt_path=folder.last if resumed else None
                )
            tested = (folder.best if recorder.best else folder.last) if saves else None
            if tested and writes:  # Lightning hands the weights to the other ranks
                task.load_state_dict(read_checkpoint(tested).contents["state_dict"])
            result = _test(trainer, task, data)
            if is_trial:
                display.say("The trial with trainer.fast_dev_run passed. Nothing was saved.")
            elif writes:
                result["checkpoint"] = tested and tested.relative_to(folder.path).as_posix()
                result |= {"epochs": len(recorder.rows), **recorder.costs()}
                if monitor and (best := recorder.best):
                    result |= {"val": best["val"], "best_epoch": best["epoch"]}
                    result |= {"monitor": monitor.name, "score": best["score"]}
                folder.write_result(result)
                scores = {f"test/{name}": value for name, value in numbers(result["test"]).items()}
                close_loggers(trainer.loggers, description.config, scores)
                display.say(f"{summary(result)}\nSaved in {folder.path}")
            if config["trainer"].get("profiler"):
                display.say(f"The profiler's reports are in {trainer.profiler.dirpath}")  # type: ignore[attr-defined]


def evaluate(job: Evaluation, world: World, signals: StopSignals) -> None:
    config = job.config
    folder = RunFolder(Path(config["output_dir"])) if config["output_dir"] else None
    if folder and world.rank == 0 and folder.holds_run():
        raise UserError(f"{folder.path} already holds results. Choose another output_dir.")
    with _running(config, world, job.trust) as (rank, display):
        checkpoint = read_checkpoint(job.checkpoint)
        description = checkpoint.description
        task = _restore(checkpoint, job.trust)
        has_classes = description.task in ("classification", "segmentation")
        data = load_data(
            config["data"],
            model=getattr(task, "model", None),
            votes=config["votes"],
            preprocessing=description.preprocessing,
            test_classes=description.class_names if has_classes else [],
            trust=job.trust,
            prepares=world.local_rank == 0,
        )
        if data.example is not None and description.model:
            found = 0 if data.example.features is None else data.example.features.shape[2]
            if found != (expected := description.in_features):
                raise UserError(f"The model takes {expected} features, and the data has {found}.")
        reports = _reports(folder) if folder else []
        trainer = rank.trainer([StopOnSignals(signals), display, *reports])
        result = {**_test(trainer, task, data), "checkpoint": str(checkpoint.path)}
        display.say(to_json(result).rstrip() if job.as_json else summary(result))
        if folder and world.rank == 0:
            folder.write_result(result)


@contextlib.contextmanager
def _running(config: Config, world: World, trust: Trust = None) -> Iterator[tuple[Rank, Display]]:
    rank = Rank(config["trainer"], world)
    display = Display(silent=world.rank > 0, bar=rank.settings.enable_progress_bar)
    try:
        with rank.running():
            yield rank, display
    except Diverged as error:
        last = RunFolder(Path(config["output_dir"] or "")).last
        kept = f" To start from the last good weights, add init_from={last}"
        raise UserError(f"{error}{kept if last.exists() else ''}") from error
    except Exception as error:
        if remedy := remedy_for(error, config, trust):
            raise UserError(remedy) from error
        raise
    finally:
        display.close()


def _monitor(config: Config, data: Data, task: type, sweeper_mode: str | None) -> Monitor | None:
    """None where there is no validation to choose by."""
    monitor = monitor_of(config, task)
    if task.__module__.startswith("layerzoo.tasks") and not config["callbacks"]:
        known = ["train/loss", "train/accuracy", *(f"val/{name}" for name in task.score_names)]  # type: ignore[attr-defined]
        if bare_name(monitor.name) not in map(bare_name, known):
            raise UserError(f"monitor={monitor.name} is no score. {suggest(monitor.name, known)}")
    if sweeper_mode not in (None, "any", monitor.mode):
        raise UserError(f"The sweeper must know which way to go. Add monitor_mode={monitor.mode}.")
    if data.has_validation or monitor.in_training:
        return monitor
    if config["monitor"] or sweeper_mode:
        who = "The sweeper's score" if sweeper_mode else f"monitor={monitor.name}"
        raise UserError(f"{who} needs a validation set. Add data.val_fraction=0.1.")
    return None


def _build(
    config: Config,
    choice: Any,
    description: Description,
    monitor: Monitor,
    rank: Rank,
    display: Display,
) -> LightningModule:
    task_type = task_class(choice)
    parts: dict[str, Any] = {}
    if description.model:
        parts["model"] = model = build_model(description.model, description.layer)
        # Under a loss scaler, a fused optimizer would hand scaled gradients to the clipping.
        fused = rank.device.type == "cuda" and rank.precision != "16-mixed"
        fused &= issubclass(task_type, Task)  # Lightning's own clipping refuses one
        optimizer = build_optimizer(config["optimizer"], model, fused=fused)
        schedule = build_schedule(config["scheduler"], monitor, rank.settings.max_steps)
        try_out(optimizer, schedule, model)

        def scheduler(built: torch.optim.Optimizer) -> Any:
            entry = schedule.configure(built, task.trainer, monitor.name, monitor.mode)
            return entry["scheduler"] if entry else torch.optim.lr_scheduler.ConstantLR(built, 1)

        parts |= {"optimizer": optimizer, "scheduler": scheduler}
        if issubclass(task_type, Task):
            parts["scheduler"] = schedule
    if description.loss:
        parts["loss"] = build_loss(description.loss, len(description.class_names))
    sections = ("model", "loss", "optimizer", "scheduler")
    if unused := [name for name in sections if name not in parts or not takes(task_type, name)]:
        display.say(f"note: {task_type.__name__} is handed no {', '.join(unused)} from the config")
    task = build_task(choice, description, **parts)
    return task


def _restore(checkpoint: Checkpoint, trust: list[str]) -> LightningModule:
    description, stored = checkpoint.description, checkpoint.description.config.get("task")
    choice = stored if isinstance(stored, dict) else description.task
    if choice == "custom":
        raise UserError(f"{checkpoint.path} is of a task of your own. Test it with a Trainer.")
    if not takes(task_class(choice, trust), "model"):
        task = build_task(choice, description, trust)
        task.load_state_dict(checkpoint.contents["state_dict"])
        return task
    parts = {"model": checkpoint.model(trust), "loss": checkpoint.loss(trust)}
    return build_task(choice, description, trust, **parts, optimizer=None, scheduler=None)


def _callbacks(config: Config, monitor: Monitor, rank: Rank) -> list[Callback]:
    settings = rank.settings
    chosen = [callbacks.SeedEachEpoch(config["seed"]), KeepScheduleInStep()]
    chosen += [StopAtMaxSteps(settings.max_steps), callbacks.StopOnDivergence()]
    for name, spec in config["callbacks"].items():
        if isinstance(spec, dict) and "monitor" in spec and spec.get("mode", "") is None:
            mode = mode_of(spec["monitor"]) if spec["monitor"] else monitor.mode
            spec = {**spec, "monitor": spec["monitor"] or monitor.name, "mode": mode}
        if spec is not None:
            chosen.append(factory(f"callbacks.{name}", spec)())
            if not isinstance(chosen[-1], Callback):
                raise UserError(f"{spec['_target_']} must build a Lightning Callback.")
    if settings.compile:
        backend = "inductor" if settings.compile is True else settings.compile
        chosen.append(callbacks.Compile(backend))
    if settings.cuda_graphs is True or (settings.cuda_graphs and not settings.compile):
        chosen.append(callbacks.CudaGraphs(only_if_safe=settings.cuda_graphs == "auto"))
    return chosen


def _reports(folder: RunFolder) -> list[Callback]:
    kinds = callbacks.Predictions, callbacks.Confusion, callbacks.Previews
    return [kind(folder.path) for kind in kinds]


def _test(trainer: Trainer, task: LightningModule, data: Data) -> dict[str, Any]:
    scores = {}
    if data.has_test and is_overridden("test_step", task):
        with allow_tf32(False):
            trainer.test(task, datamodule=data.module, verbose=False)
        scores = figures(trainer, "test")
    backend = native.backend(trainer.strategy.root_device)
    return {"test": scores, "backend": backend, "parameters": _count_parameters(task)}


def _opening(
    description: Description, data: Data, task: LightningModule, rank: Rank, folder: RunFolder
) -> str:
    choices = description.config["choices"]
    if description.loss and "MSE" in description.loss["_target_"]:
        choices = {**choices, "loss": "mse"}
    groups = ("data", "model", "layer", "loss", "optimizer")
    chosen = " ".join(f"{group}={choices[group]}" for group in groups if choices.get(group))
    splits = getattr(data.module, "splits", None)
    parts = {"training": "train", "validation": "val", "test": "test"}
    sets = {name: getattr(splits, part, None) for name, part in parts.items()}
    sizes = ", ".join(
        f"{len(part):,} {name}" for name, part in sets.items() if isinstance(part, Sized)
    )
    device = torch.cuda.get_device_name(rank.device) if rank.device.type == "cuda" else rank.device
    return (
        f"{type(task).__name__}: {chosen}\n"
        f"{_count_parameters(task):,} parameters; {sizes and f'{sizes} samples; '}"
        f"{rank.world.size} × {device}, {rank.precision}\n"
        f"Run folder: {folder.path}"
    )


def _count_parameters(task: LightningModule) -> int:
    return sum(parameter.numel() for parameter in getattr(task, "model", task).parameters())
