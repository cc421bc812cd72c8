"""torch.compile over a training step."""

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from layerzoo.tasks import Task


class Compile(Callback):
    """Compiles a task's model and loss as one, or another module's children. Names don't change."""

    def __init__(self, backend: str = "inductor") -> None:
        self._backend = backend

    def on_train_start(self, trainer: Trainer, task: LightningModule) -> None:
        if isinstance(task, Task):
            task.use_step(torch.compile(task.step, backend=self._backend))
        else:
            for child in task.children():
                child.compile(backend=self._backend)

    def on_train_end(self, trainer: Trainer, task: LightningModule) -> None:
        if isinstance(task, Task):
            task.use_step(None)
