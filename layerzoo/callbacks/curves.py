"""A row of figures for each epoch, as a table and a plot."""

import math
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from layerzoo.storage import csv_text, png_of, write_atomically
from layerzoo.tasks import Task

_SECONDS_BETWEEN_PLOTS = 120


class Curves(Callback):
    """Writes `folder`/metrics.csv and curves.png, from what is logged under train and val.

    Each row also has the rate, the step's and the epoch's time and the peak memory. The rows travel
    in checkpoints, so a moved or resumed run keeps its history.

    Args:
        score: plotted beside the loss and the accuracy; by default the task's own.
    """

    def __init__(self, folder: str | os.PathLike[str], score: str | None = None) -> None:
        self.rows: list[dict[str, float]] = []
        self.validation: dict[str, Any] = {}
        self._path, self._score = Path(folder), score
        self._plotted = self._began = time.perf_counter()
        self._resumed: float | None = None
        self._rate = self._seconds = self._memory = 0.0
        self._steps = 0

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self.rows}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.rows = state_dict["rows"]

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._score = self._score or getattr(module, "monitor", "val/loss")
        if module.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(module.device)

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.validation, self._steps, self._seconds = {}, 0, 0.0
        self._rate = float(trainer.optimizers[0].param_groups[0]["lr"]) if trainer.optimizers else 0
        self._began = self._resumed = time.perf_counter()

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        self._steps += 1
        if trainer.is_last_batch:
            self._stop_the_clock(module.device)

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._stop_the_clock(module.device)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self.validation = figures(trainer, "val")
        self._resumed = None if trainer.is_last_batch else time.perf_counter()

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._stop_the_clock(module.device)
        row = {"epoch": trainer.current_epoch + 1, "step": trainer.global_step, "lr": self._rate}
        for stage, found in (("train", figures(trainer, "train")), ("val", self.validation)):
            row |= {f"{stage}_{k}": v for k, v in numbers(found).items() if k != "samples"}
        if not row.get("train_non_finite_steps"):
            row.pop("train_non_finite_steps", None)
        row["step_time_ms"] = 1000 * self._seconds / max(1, self._steps)
        row["peak_memory_mb"] = self._memory / 2**20
        row["epoch_time_s"] = time.perf_counter() - self._began
        self.rows.append(row)
        self.before_writing(trainer)
        # Now with the time spent saving, which a checkpoint's own copy of this row can't hold.
        row["epoch_time_s"] = time.perf_counter() - self._began
        if trainer.is_global_zero:
            self.write(plot=time.perf_counter() - self._plotted > _SECONDS_BETWEEN_PLOTS)

    def on_fit_end(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.is_global_zero and self.rows:
            self.write(plot=True)

    def before_writing(self, trainer: Trainer) -> None:
        """For a subclass: the epoch's row is in `rows`."""

    @property
    def shown(self) -> list[str]:
        """The figures that matter most."""
        return list(dict.fromkeys(("loss", "accuracy", bare_name(self._score or "loss"))))

    def write(self, *, plot: bool) -> None:
        columns = list(dict.fromkeys(name for row in self.rows for name in row))
        table = csv_text([columns, *(map(row.get, columns) for row in self.rows)])
        write_atomically(self._path / "metrics.csv", table)
        panels = [name for name in self.shown if {f"train_{name}", f"val_{name}"} & {*columns}]
        if plot and panels:
            write_atomically(self._path / "curves.png", _picture(self.rows, panels))
            self._plotted = time.perf_counter()

    def _stop_the_clock(self, device: torch.device) -> None:
        if self._resumed is None:
            return
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        self._seconds, self._resumed = self._seconds + time.perf_counter() - self._resumed, None
        if not self.validation:  # the peak is that of training, up to the epoch's first validation
            self._memory = _peak_memory(device)


def figures(trainer: Trainer, stage: str) -> dict[str, Any]:
    """A task's exact results, and all else that was logged under `stage`. Every rank calls it."""
    task = trainer.lightning_module
    exact: dict[str, Any] = {}
    if isinstance(task, Task):
        exact = task.training_results() if stage == "train" else task.results.get(stage, {})
    logged = {
        bare_name(name): float(value)
        for name, value in trainer.callback_metrics.items()
        if name.startswith((f"{stage}/", f"{stage}_")) and not name.endswith(("_step", "_epoch"))
    }
    return exact | {name: value for name, value in logged.items() if name not in exact}


def bare_name(name: str) -> str:
    """Without its stage: both val/loss and val_loss give loss."""
    stage = next((s for s in ("train", "val", "test") if name.startswith((f"{s}/", f"{s}_"))), None)
    return name[len(stage) + 1 :] if stage else name


def numbers(results: dict[str, Any]) -> dict[str, float]:
    return {name: value for name, value in results.items() if isinstance(value, int | float)}


def _picture(rows: list[dict[str, float]], panels: list[str]) -> bytes:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(4.5 * len(panels), 3.4), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        for part, colour in (("train", "C0"), ("val", "C1")):
            key = f"{part}_{name}"
            if known := [(row["epoch"], row[key]) for row in rows if key in row]:
                axes.plot(*zip(*known, strict=True), ".-", color=colour, label=part)
        axes.set_xlabel("epoch")
        axes.set_title(name.replace("_", " "), parse_math=False)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        axes.legend()
    return png_of(figure)


def _peak_memory(device: torch.device) -> float:
    """Bytes: of tensors on a GPU, else of the whole process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return math.nan
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
