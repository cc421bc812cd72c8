"""Replays a task's training step as one CUDA graph."""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer, callbacks
from torch import nn

from layerzoo import models, native
from layerzoo import nn as layers
from layerzoo.callbacks.capture import GraphedLoss
from layerzoo.data.batches import Batch
from layerzoo.errors import UserError
from layerzoo.tasks import Task
from layerzoo.tasks.task import Step

_SAFE_MODELS = (models.Stack, models.DGCNN, models.PointNet2, models.PointNeXt)
_SAFE_LOSSES = (
    layers.CrossEntropyLoss,
    layers.QuadraticLoss,
    layers.ChamferLoss,
    layers.SinkhornLoss,
    nn.MSELoss,
    nn.L1Loss,
)
# Lightning's others may change the model, or call the user's code.
_SAFE_CALLBACKS = (
    callbacks.Checkpoint,
    callbacks.DeviceStatsMonitor,
    callbacks.EarlyStopping,
    callbacks.LearningRateMonitor,
    callbacks.ModelSummary,
    callbacks.ProgressBar,
    callbacks.Timer,
    callbacks.WeightAveraging,
)


class CudaGraphs(Callback):
    """One launch in place of hundreds, for the model, the loss and the backward pass of a `Task`.

    It works with accumulation, clipping and DDP, and does nothing on a CPU. Batches of another
    shape than the first run without the graph. A replay runs no Python, so the step must neither
    read values back nor change between steps; it is captured again if an epoch begins with
    parameters or buffers replaced, or with others frozen.

    Args:
        only_if_safe: stay off, silently, unless the model is `Stack`, `DGCNN`, `PointNet2` or
            `PointNeXt`, and all else that runs is known to allow a graph.
    """

    def __init__(self, *, only_if_safe: bool = False) -> None:
        self._only_if_safe = only_if_safe
        self._plain: Step | None = None
        self._captured: Any = None

    def on_train_start(self, trainer: Trainer, task: LightningModule) -> None:
        self._plain = self._captured = None

    def on_train_batch_start(
        self, trainer: Trainer, task: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if (batch_idx and self._captured) or task.device.type != "cuda":
            return
        state = (
            trainer.accumulate_grad_batches,
            [parameter.requires_grad for parameter in task.parameters()],
            [module.training for module in task.modules()],
            [tensor.data_ptr() for tensor in (*task.parameters(), *task.buffers())],
        )
        if state == self._captured:
            return
        self._captured = state
        if self._only_if_safe and not _is_safe(trainer, task):
            return
        if obstacle := _obstacle(trainer, task, batch):
            if not self._only_if_safe:
                task.print(f"CUDA graphs are off: they don't work with {obstacle}.")
            return
        assert isinstance(task, Task)
        self._plain = self._plain or task.current_step
        task.use_step(self._plain)  # frees an earlier graph
        try:
            with trainer.precision_plugin.train_step_context():
                _capture(trainer, task, task.as_batch(batch))
        except RuntimeError as error:
            if "captur" not in str(error).lower():
                raise
            raise UserError(
                "The step can't be captured in a CUDA graph, usually because the model or the "
                "loss reads a value back from the GPU. Set trainer.cuda_graphs=false, or in "
                "Python leave out CudaGraphs."
            ) from error

    def on_train_end(self, trainer: Trainer, pl_module: Any, *_: Any, **__: Any) -> None:
        if self._plain:
            pl_module.use_step(None)  # frees the graph's memory

    on_exception = on_train_end


def _capture(trainer: Trainer, task: Task, example: Any) -> None:
    plain = task.current_step
    # Autograd is needed to exchange or add up gradients, and where a subclass adds to the loss.
    needs_autograd = (
        trainer.model is not task
        or trainer.accumulate_grad_batches > 1
        or type(task).training_step is not Task.training_step
    )
    graph = GraphedLoss(
        lambda *parts: plain(Batch(*parts)),
        task,
        *example,
        differentiable=needs_autograd,
        clip=task.clip,
    )
    task.use_step(lambda batch: graph(*batch), graph.hand_over)


def _obstacle(trainer: Trainer, task: LightningModule, batch: Any) -> str | None:
    if not isinstance(task, Task):
        return "a module that is no layerzoo Task"
    synchronised = any(isinstance(module, nn.SyncBatchNorm) for module in task.modules())
    obstacles = {
        "packed batches": not isinstance(task.as_batch(batch), Batch),
        "synchronised BatchNorm": synchronised and trainer.world_size > 1,
        "16-mixed precision": trainer.precision == "16-mixed",
        "the reference backend": native.backend(task.device) != "cuda",
        "anomaly detection": torch.is_anomaly_enabled(),
    }
    return next((name for name, applies in obstacles.items() if applies), None)


def _is_safe(trainer: Trainer, task: LightningModule) -> bool:
    """Code of the user's own could change the step in a way that a replay would miss."""
    hooks = trainer.callbacks  # type: ignore[attr-defined]
    parts = [*task.modules(), *hooks, *trainer.optimizers, trainer.strategy]
    foreign = [hook for hook in hooks if not type(hook).__module__.startswith("layerzoo.")]
    return (
        type(getattr(task, "model", None)) in _SAFE_MODELS
        and type(getattr(task, "loss", None)) in _SAFE_LOSSES
        and all(type(p).__module__.startswith(("layerzoo.", "torch.", "lightning.")) for p in parts)
        and all(isinstance(hook, _SAFE_CALLBACKS) for hook in foreign)
        and not any(isinstance(part, layers.CupyPool) for part in parts)
        and type(trainer.strategy).__name__ in ("SingleDeviceStrategy", "DDPStrategy")
    )
