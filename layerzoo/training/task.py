"""The LightningModule that every task extends."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection, SumMetric

from layerzoo.checkpoint import Description
from layerzoo.data.loaders import Share
from layerzoo.data.sets import Batch
from layerzoo.errors import UserError, suggest
from layerzoo.training.graphs import GraphedGradients, LossFunction

_TASKS = {
    "classification": "layerzoo.training.classification:Classification",
    "reconstruction": "layerzoo.training.reconstruction:Reconstruction",
    "segmentation": "layerzoo.training.segmentation:Segmentation",
}


def task_class(name: str) -> type["Task"]:
    if name not in _TASKS:
        raise UserError(f"Unknown task {name}. {suggest(name, _TASKS)}")
    return pkgutil.resolve_name(_TASKS[name])


class Task(LightningModule, ABC):
    """A model, a loss and the way to score them. Subclasses fill in the first block of methods."""

    monitor: ClassVar[str]
    """The entry of `scores()` that picks best.ckpt on the validation set."""
    higher_is_better: ClassVar[bool] = True
    training_score_names: ClassVar[tuple[str, ...]] = ()
    labels_per_point: ClassVar[bool | None] = None
    """Whether the data must label points or clouds; None if the task reads no labels."""

    def __init__(self, model: nn.Module, loss: nn.Module, description: Description) -> None:
        super().__init__()
        self.model, self.loss, self.description = model, loss, description
        self.metrics: Any = self.make_metrics()
        self._total_loss = SumMetric(nan_strategy="disable").set_dtype(torch.float64)
        self._samples = SumMetric(nan_strategy="disable").set_dtype(torch.float64)
        self.step_function: LossFunction = self.loss_and_scores
        self._graph_has_clipped = False
        self.make_optimizers: Callable[[], Any] | None = None
        self.results: dict[str, Any] = {}
        """Of the latest validation or test pass, over all ranks."""

    @abstractmethod
    def objective(self, prediction: Tensor, batch: Batch) -> Tensor:
        """The scalar to minimise. It may run in a CUDA graph, so it must not synchronise."""

    def training_scores(self, prediction: Tensor, batch: Batch) -> tuple[Tensor, ...]:
        """Cheap scalars, as in `training_score_names`, under the same rule."""
        return ()

    @abstractmethod
    def make_metrics(self) -> Metric | MetricCollection:
        """Becomes `self.metrics`, which is reset before each validation or test pass."""

    @abstractmethod
    def measure(self, prediction: Tensor, batch: Batch) -> None:
        """Update `self.metrics` with one evaluation batch."""

    @abstractmethod
    def scores(self) -> dict[str, Any]:
        """Plain values from `self.metrics.compute()`. Every rank calls it.

        Numbers reach metrics.csv and the tables; nested values reach result.json only.
        """

    def save_artifacts(self, folder: Path) -> None:
        """Write pictures of the test pass. Only rank 0 calls it, after `scores()`."""

    def forward(self, points: Tensor, features: Tensor | None = None) -> Tensor:
        return self.model(points) if features is None else self.model(points, features)

    def loss_and_scores(
        self, points: Tensor, labels: Tensor, features: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The loss, and a vector of it and the training scores."""
        batch = Batch(points, labels, features)
        prediction = self.forward(points, features)
        loss = self.objective(prediction, batch)
        if loss.ndim:
            raise UserError(
                f"The loss must be one number, got shape {tuple(loss.shape)}. Reduce it, as "
                "loss.reduction=mean does."
            )
        scores = (loss.detach(), *self.training_scores(prediction.detach(), batch))
        return loss, torch.stack([score.float() for score in scores])

    def training_step(self, batch: Batch) -> dict[str, Tensor]:
        loss, scores = self.step_function(*batch)
        return {"loss": loss, "scores": scores}

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if isinstance(self.step_function, GraphedGradients) and not loss.requires_grad:
            self.step_function.hand_over()
            self._graph_has_clipped = True
        else:
            loss.backward(*args, **kwargs)
            self._graph_has_clipped = False

    def evaluate(self, batch: Any) -> None:
        """Score a `Batch`. Override it where the evaluation set holds items of another kind."""
        prediction = self.forward(batch.points, batch.features)
        self.count(len(batch.points), self.objective(prediction, batch))
        self.measure(prediction, batch)

    def count(self, samples: int, mean_loss: Tensor) -> None:
        self._samples.update(samples)
        self._total_loss.update(mean_loss.double() * samples)

    def validation_step(self, share: Share) -> None:
        if share.item is not None:
            # In float32, so that scores are those of the model that `load_model` returns.
            with torch.autocast(self.device.type, enabled=False):
                self.evaluate(share.item)

    def on_validation_epoch_start(self) -> None:
        for metric in (self.metrics, self._total_loss, self._samples):
            metric.reset()

    def on_validation_epoch_end(self) -> None:
        samples = int(self._samples.compute())
        loss = float(self._total_loss.compute()) / max(1, samples)
        self.results = {"samples": samples, **self.scores(), "loss": loss}

    def test_step(self, share: Share) -> None:
        self.validation_step(share)

    def on_test_epoch_start(self) -> None:
        self.on_validation_epoch_start()

    def on_test_epoch_end(self) -> None:
        self.on_validation_epoch_end()

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        return batch  # the loaders deliver to the device

    def configure_optimizers(self) -> Any:
        assert self.make_optimizers is not None
        return self.make_optimizers()

    def configure_gradient_clipping(
        self,
        optimizer: torch.optim.Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        # Lightning's own refuses fused optimizers under bf16, where no loss scale is in the way.
        if not self._graph_has_clipped:
            self.clip([p for group in optimizer.param_groups for p in group["params"]])

    def clip(self, parameters: list[nn.Parameter]) -> None:
        if limit := self.trainer.gradient_clip_val:
            by_value = self.trainer.gradient_clip_algorithm == "value"
            (nn.utils.clip_grad_value_ if by_value else nn.utils.clip_grad_norm_)(parameters, limit)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["layerzoo"] = self.description.stored()
