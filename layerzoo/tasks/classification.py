"""One label a cloud."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from layerzoo.data.batches import IGNORE, AnyBatch, Batch
from layerzoo.errors import UserError
from layerzoo.nn import CrossEntropyLoss
from layerzoo.tasks.task import Task


class Classification(Task):
    """Logits (B, classes) against a class for each cloud, by default under cross entropy.

    Its scores are `accuracy` and `mean_class_accuracy`; `results` also holds `class_accuracy`.

    Args:
        class_names: by default the data module's, or else numbers.
        one_hot: the loss compares the softmax with the one-hot label, as `QuadraticLoss` must.

    Attributes:
        confusion: of the latest pass, with a row for each true class.
    """

    kind: ClassVar[str] = "classification"
    monitor: ClassVar[str] = "val/accuracy"
    score_names: ClassVar[tuple[str, ...]] = ("loss", "accuracy", "mean_class_accuracy")

    def __init__(
        self,
        model: nn.Module,
        class_names: Sequence[str] | None = None,
        *,
        loss: Callable[..., Tensor] | None = None,
        optimizer: Any = None,
        scheduler: Any = None,
        one_hot: bool = False,
    ) -> None:
        super().__init__(model, loss=loss, optimizer=optimizer, scheduler=scheduler)
        self.class_names = [] if class_names is None else [str(name) for name in class_names]
        if len(set(self.class_names)) < len(self.class_names):
            raise ValueError(f"class_names must differ, got {self.class_names}")
        self.one_hot = one_hot
        self.confusion: Tensor | None = None

    def setup(self, stage: str) -> None:
        data = getattr(self.trainer, "datamodule", None)
        self.class_names = self.class_names or list(map(str, getattr(data, "class_names", ())))

    def default_loss(self) -> nn.Module:
        return CrossEntropyLoss()

    def objective(self, prediction: Tensor, batch: AnyBatch) -> Tensor:
        classes = len(self.class_names) or prediction.shape[-1]
        if not batch.labels.numel() and batch.points.numel():
            raise UserError(f"{type(self).__name__} needs labels, and this batch has none.")
        if prediction.shape != (*batch.labels.shape, classes):
            raise UserError(
                f"The model must return logits of shape {(*batch.labels.shape, classes)}, got "
                f"{tuple(prediction.shape)}. Give its constructor a num_classes argument."
            )
        if batch.labels.is_floating_point():
            raise UserError("Labels must be whole numbers. For float targets, use Regression.")
        logits, labels = prediction.flatten(end_dim=-2), batch.labels.flatten().long()
        if not self.one_hot:
            return self.loss(logits, labels)
        one_hot = labels[:, None] == torch.arange(classes, device=labels.device)
        probabilities = logits.float().softmax(dim=-1) * (labels != IGNORE)[:, None]
        return self.loss(probabilities, one_hot.float())

    def training_scores(self, prediction: Tensor, batch: AnyBatch) -> dict[str, Tensor]:
        return {"accuracy": self._accuracy(prediction, batch)}

    def weight_of(self, batch: Batch) -> Tensor:
        counted = self._counted(batch.labels)
        for module in self.loss.modules() if isinstance(self.loss, nn.Module) else ():
            weight = getattr(module, "weight", None)
            if isinstance(weight, Tensor) and not isinstance(weight, nn.Parameter):
                return (weight.float()[batch.labels.long() * counted] * counted).sum()
        return counted.sum()

    def measure(self, prediction: Tensor, batch: Batch) -> dict[str, Tensor]:
        classes, labels = prediction.shape[-1], batch.labels.flatten().long()
        counted = self._counted(labels)
        cells = (labels * classes + prediction.argmax(dim=-1).flatten()) * counted
        confusion = labels.new_zeros(classes**2).index_add_(0, cells, counted.long())
        self.totals.count("confusion", confusion.view(classes, classes))
        return {}

    def describe_samples(self, prediction: Tensor, batch: Batch) -> dict[str, Tensor]:
        probabilities = prediction.float().softmax(dim=-1)
        confidence, predicted = probabilities.max(dim=-1)
        of_label = probabilities.gather(1, batch.labels.long().clamp(min=0)[:, None])[:, 0]
        return {
            "label": batch.labels,
            "predicted": predicted,
            "confidence": confidence,
            "label_probability": of_label,
        }

    def scores(self, totals: dict[str, Tensor]) -> dict[str, Any]:
        self.confusion = totals["confusion"]
        correct, total = self.confusion.diagonal().double(), self.confusion.sum(dim=1)
        return {
            "accuracy": float(correct.sum() / total.sum()),
            "mean_class_accuracy": float((correct / total).nanmean()),
            "class_accuracy": self.by_class(correct / total),
            **super().scores(totals),
        }

    def by_class(self, values: Tensor) -> dict[str, float]:
        """Under the classes' names, without those that are NaN."""
        names = self.class_names or map(str, range(len(values)))
        return {n: v for n, v in zip(names, values.tolist(), strict=True) if not math.isnan(v)}

    def combine_votes(self, predictions: Iterable[Tensor]) -> Tensor:
        """The logarithm of the mean probabilities."""
        votes = torch.stack([logits.float().log_softmax(dim=-1) for logits in predictions])
        return votes.logsumexp(dim=0) - math.log(len(votes))

    @classmethod
    def stored_arguments(cls, description: Any) -> dict[str, Any]:
        one_hot = {"one_hot": True} if (description.loss or {}).get("one_hot") else {}
        return {"class_names": description.class_names, **one_hot}

    def _recorded_loss(self) -> dict[str, Any] | None:
        loss = super()._recorded_loss()
        return {**loss, "one_hot": True} if loss and self.one_hot else loss

    def _counted(self, labels: Tensor) -> Tensor:
        return (labels != IGNORE) & (labels != getattr(self.loss, "ignore_index", IGNORE))

    def _accuracy(self, prediction: Tensor, batch: AnyBatch) -> Tensor:
        counted = self._counted(batch.labels)
        correct = (prediction.argmax(dim=-1) == batch.labels) & counted
        return correct.sum() / counted.sum().clamp(min=1)
