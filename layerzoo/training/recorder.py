"""The record of a run. It waits for the device only every `trainer.log_every_n_steps` steps."""

import math
import resource
import statistics
import sys
import time
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from layerzoo.checkpoint import read_checkpoint
from layerzoo.errors import UserError
from layerzoo.training import report
from layerzoo.training.run_folder import RunFolder
from layerzoo.training.task import Task

_SECONDS_BETWEEN_PLOTS = 120
_NAN_STEPS = 20  # in a row; a loss scaler recovers from a few


class Recorder(Callback):
    """Keeps a row of figures for each epoch, and writes the checkpoints and metrics.csv.

    The rows travel in the checkpoint and name no path, so a moved or resumed run keeps its
    history and its best score.
    """

    def __init__(
        self, task: Task, folder: RunFolder, display: report.Display, read_every: int
    ) -> None:
        self._task, self._folder, self._display = task, folder, display
        self._read_every = read_every
        self.rows: list[dict[str, float]] = []
        self.best: dict[str, Any] | None = None
        """The epoch of best.ckpt, and its validation results."""
        self._plotted = time.monotonic()
        self._begin_epoch()

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self.rows, "best": self.best}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.rows = state_dict["rows"]
        # From best.ckpt itself: after a kill between the two saves, it is ahead of last.ckpt.
        if self._folder.best.exists():
            best = read_checkpoint(self._folder.best)
            self.best = best.contents["callbacks"][self.state_key]["best"]
        elif state_dict["best"]:
            self._display.say("best.ckpt is gone, so only the epochs to come can be the best.")

    def costs(self) -> dict[str, float | None]:
        """Medians over the epochs, without the first, which builds and warms up."""
        rows = self.rows[1:] or self.rows
        if not rows:
            return dict.fromkeys(("step_time_ms", "epoch_time_s", "peak_memory_mb"))
        return {
            "step_time_ms": statistics.median(row["step_time_ms"] for row in rows),
            "epoch_time_s": statistics.median(row["epoch_time_s"] for row in rows),
            "peak_memory_mb": max(row["peak_memory_mb"] for row in self.rows),
        }

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._begin_epoch()
        self._task.results = {}
        self._rate = float(trainer.optimizers[0].param_groups[0]["lr"])
        self._display.begin(f"Epoch {_epoch_of(trainer)}", trainer.num_training_batches)

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._unread.append(outputs["scores"])
        self._display.advance()
        last = batch_idx + 1 == trainer.num_training_batches
        if last or len(self._unread) == self._read_every:
            self._read(trainer)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        task, names = self._task, ("loss", *self._task.training_score_names)
        self._read(trainer)
        scores = torch.cat(self._read_scores).double()
        scores = scores[scores[:, 0].isfinite()]
        totals = torch.cat([scores.sum(dim=0), scores.new_tensor([len(scores)])])
        *sums, steps = trainer.strategy.reduce(
            totals.float().to(task.device), reduce_op="sum"
        ).tolist()
        weights = [
            t.detach().flatten() for t in task.state_dict().values() if t.is_floating_point()
        ]
        if not steps or not torch.cat(weights).isfinite().all():
            raise self._diverged(trainer)

        row = {"epoch": trainer.current_epoch + 1, "step": trainer.global_step, "lr": self._rate}
        row |= {f"train_{name}": total / steps for name, total in zip(names, sums, strict=True)}
        row |= {f"val_{k}": v for k, v in report.numbers(task.results).items() if k != "samples"}
        row["step_time_ms"] = 1000 * (self._last_read - self._began) / self._steps
        row["peak_memory_mb"] = self._peak_memory / 2**20
        row["epoch_time_s"] = time.perf_counter() - self._began
        self.rows.append(row)
        self._save(trainer)
        # Now with the time spent saving, which the checkpoint's own copy of this row can't hold.
        row["epoch_time_s"] = time.perf_counter() - self._began
        self._display.finish(report.epoch_line(_epoch_of(trainer), row, task.monitor))
        if trainer.is_global_zero:
            report.write_metrics(self._folder, self.rows)
            if trainer.logger:
                trainer.logger.log_metrics(row, trainer.global_step)
            if time.monotonic() - self._plotted > _SECONDS_BETWEEN_PLOTS:
                report.plot_curves(self._folder, self.rows, task.monitor)
                self._plotted = time.monotonic()

    def _begin_epoch(self) -> None:
        self._unread: list[Tensor] = []
        self._read_scores: list[Tensor] = []
        self._steps = self._bad_steps = self._peak_memory = 0
        self._rate = 0.0
        self._began = self._last_read = time.perf_counter()

    def _read(self, trainer: Trainer) -> None:
        """Fetch the scores of the steps since the last call. This waits for the device."""
        if not self._unread:
            return
        scores = torch.stack(self._unread).cpu()
        self._unread.clear()
        self._read_scores.append(scores)
        self._steps += len(scores)
        self._last_read = time.perf_counter()
        self._peak_memory = _peak_memory(self._task.device)
        self._bad_steps = 0 if scores[:, 0].isfinite().any() else self._bad_steps + len(scores)
        if self._bad_steps >= _NAN_STEPS:
            raise self._diverged(trainer)
        self._display.show(f"loss {scores[:, 0].mean():.4f}")

    def _diverged(self, trainer: Trainer) -> UserError:
        last = self._folder.last
        kept = (
            f" To start from the last good weights, add init_from={last}" if last.exists() else ""
        )
        return UserError(
            f"Training diverged in epoch {trainer.current_epoch + 1}: the loss or the weights are "
            "NaN or infinite. Lower optimizer.lr, set trainer.gradient_clip_val=1, or use "
            f"trainer.precision=32-true.{kept}"
        )

    def _save(self, trainer: Trainer) -> None:
        task, sign = self._task, 1 if self._task.higher_is_better else -1
        score = task.results.get(task.monitor, math.nan)
        record = sign * self.best["val"][task.monitor] if self.best else -math.inf
        if trainer.is_global_zero:
            self._folder.result.unlink(missing_ok=True)  # of the run before it was extended
        # Best first: last.ckpt must never tell of a best.ckpt that was not written.
        if sign * score > record:
            self.best = {"epoch": trainer.current_epoch + 1, "val": task.results}
            trainer.save_checkpoint(self._folder.best, weights_only=False)
        trainer.save_checkpoint(self._folder.last, weights_only=False)


def _epoch_of(trainer: Trainer) -> str:
    total = f"/{trainer.max_epochs}" if (trainer.max_epochs or 0) > 0 else ""
    return f"{trainer.current_epoch + 1}{total}"


def _peak_memory(device: torch.device) -> int:
    """Bytes: of tensors on a GPU, else of the whole process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
