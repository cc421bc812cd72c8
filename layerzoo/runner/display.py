"""What a person sees of a run: its opening, progress, a line for each epoch and a summary."""

import math
import time
from collections.abc import Sized
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_only
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from layerzoo.callbacks.curves import numbers
from layerzoo.checkpoint import Description
from layerzoo.runner.data_setup import Data

_SECONDS_BETWEEN_FRAMES = 0.25


@rank_zero_only
def say(text: str) -> None:
    print(text, flush=True)


class Bar(Callback):
    """Lightning's bars draw in every step or from a thread, which slows a step of a millisecond."""

    def __init__(self) -> None:
        self._bar, self._drawn = Progress(), 0.0

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        title, steps = f"Epoch {_epoch_of(trainer)}", trainer.num_training_batches
        if trainer.testing:
            title, steps = "Testing", sum(trainer.num_test_batches)
        columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), "{task.description}"
        self._bar = Progress(title, *columns, console=Console(), auto_refresh=False, transient=True)
        self._task = self._bar.add_task("", total=None if math.isinf(steps) else steps)
        self._bar.start()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, *_: Any, **__: Any
    ) -> None:
        self._bar.advance(self._task)
        if time.monotonic() - self._drawn > _SECONDS_BETWEEN_FRAMES:
            loss = outputs.get("loss") if trainer.training and isinstance(outputs, dict) else None
            note = "" if loss is None else f"loss {loss * trainer.accumulate_grad_batches:.4f}"
            self._bar.update(self._task, description=note, refresh=True)
            self._drawn = time.monotonic()

    def on_train_epoch_end(self, *_: Any, **__: Any) -> None:
        self._bar.live.stop()

    on_test_start, on_test_batch_end = on_train_epoch_start, on_train_batch_end
    on_test_end = on_exception = on_train_epoch_end


def opening(description: Description, data: Data, task: LightningModule, trainer: Trainer) -> str:
    choices = description.config["choices"]
    if description.loss and "MSE" in description.loss["_target_"]:
        choices = {**choices, "loss": "mse"}
    if not getattr(type(task), "objective", task).__module__.startswith("layerzoo."):
        choices = {**choices, "loss": None}  # the task's own objective may not use it
    groups = ("data", "model", "layer", "loss", "optimizer")
    chosen = " ".join(f"{group}={choices[group]}" for group in groups if choices.get(group))
    splits = getattr(data.module, "splits", None)
    parts = {"training": "train", "validation": "val", "test": "test"}
    sets = {name: getattr(splits, part, None) for name, part in parts.items()}
    sizes = ", ".join(
        f"{len(part):,} {name}" for name, part in sets.items() if isinstance(part, Sized)
    )
    device = trainer.strategy.root_device
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else device
    return (
        f"{type(task).__name__}: {chosen}\n"
        f"{count_parameters(task):,} parameters; {sizes and f'{sizes} samples; '}"
        f"{trainer.world_size} × {hardware}, {trainer.precision}\n"
        f"Run folder: {description.config['output_dir']}"
    )


def count_parameters(task: LightningModule) -> int:
    return sum(parameter.numel() for parameter in getattr(task, "model", task).parameters())


def epoch_line(trainer: Trainer, row: dict[str, float], shown: list[str]) -> str:
    names = (f"{part}_{name}" for part in ("train", "val") for name in shown)
    figures = (f"{name.replace('_', ' ')} {_short(row[name])}" for name in names if name in row)
    return f"Epoch {_epoch_of(trainer)}  {'  '.join(figures)}  {row['epoch_time_s']:.1f} s"


def summary(result: dict[str, Any]) -> str:
    lines = {
        f"{part} {name.replace('_', ' ')}": _short(value)
        for part in ("val", "test")
        for name, value in numbers(result.get(part, {})).items()
    }
    lines["checkpoint"] = result["checkpoint"] or "none"
    lines["parameters"] = f"{result['parameters']:,}"
    lines["backend"] = result["backend"]
    if result.get("step_time_ms") is not None:
        lines["step time"] = f"{result['step_time_ms']:.2f} ms"
        lines["peak memory"] = f"{result['peak_memory_mb']:.0f} MB"
    width = max(map(len, lines))
    return "\n".join(f"  {name:<{width}}  {value}" for name, value in lines.items())


def _epoch_of(trainer: Trainer) -> str:
    total = f"/{trainer.max_epochs}" if (trainer.max_epochs or 0) > 0 else ""
    return f"{trainer.current_epoch + 1}{total}"


def _short(value: float) -> str:
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:.2e}" if 0 < abs(value) < 0.001 else f"{value:.4f}"
