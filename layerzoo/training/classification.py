"""One label a cloud."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torchmetrics.classification import MulticlassConfusionMatrix

from layerzoo.data.sets import IGNORE, Batch
from layerzoo.errors import UserError
from layerzoo.training.task import Task


class Classification(Task):
    """Its methods take logits (..., classes) and skip `IGNORE`, so they serve points as well."""

    monitor = "accuracy"
    training_score_names = ("accuracy",)
    labels_per_point: ClassVar[bool | None] = False

    def objective(self, prediction: Tensor, batch: Batch) -> Tensor:
        classes = len(self.description.class_names)
        if prediction.shape != (*batch.labels.shape, classes):
            raise UserError(
                f"The model must return logits of shape {(*batch.labels.shape, classes)}, got "
                f"{tuple(prediction.shape)}. Give its constructor a num_classes argument."
            )
        logits, labels = prediction.flatten(end_dim=-2), batch.labels.flatten()
        if not self.description.loss.get("one_hot"):
            return self.loss(logits, labels)
        one_hot = labels[:, None] == torch.arange(classes, device=labels.device)
        probabilities = logits.float().softmax(dim=-1) * (labels != IGNORE)[:, None]
        return self.loss(probabilities, one_hot.float())

    def training_scores(self, prediction: Tensor, batch: Batch) -> tuple[Tensor, ...]:
        correct = (prediction.argmax(dim=-1) == batch.labels).sum()
        return (correct / (batch.labels != IGNORE).sum().clamp(min=1),)

    def make_metrics(self) -> MulticlassConfusionMatrix:
        classes = len(self.description.class_names)
        return MulticlassConfusionMatrix(classes, ignore_index=IGNORE, validate_args=False)

    def measure(self, prediction: Tensor, batch: Batch) -> None:
        self.metrics.update(prediction.argmax(dim=-1).flatten(), batch.labels.flatten())

    def scores(self) -> dict[str, Any]:
        confusion = self.metrics.compute().cpu().double()
        correct, total = confusion.diagonal(), confusion.sum(dim=1)
        recall = (correct / total).tolist()
        names = self.description.class_names
        per_class = {name: recall[i] for i, name in enumerate(names) if total[i] > 0}
        return {
            "accuracy": float(correct.sum() / total.sum()),
            "mean_class_accuracy": float((correct / total).nanmean()),
            "class_accuracy": per_class,
        }
