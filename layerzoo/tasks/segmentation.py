"""One label a point."""

from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor

from layerzoo.data.batches import AnyBatch, Batch, PackedBatch
from layerzoo.tasks.classification import Classification


class Segmentation(Classification):
    """Logits for each point, against its class or `IGNORE`. It adds `mean_iou` and `iou`.

    Evaluation takes the loss of each cloud by itself, so that one which couples all the points
    that it is given, as Lovász's does, doesn't depend on the batch size.
    """

    kind: ClassVar[str] = "segmentation"
    monitor: ClassVar[str] = "val/mean_iou"
    score_names: ClassVar[tuple[str, ...]] = (*Classification.score_names, "mean_iou")

    def training_step(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        """Ranks' packed batches differ in size, so each loss counts by its share of the labels."""
        outputs = super().training_step(batch, batch_idx)
        if self.trainer.world_size > 1 and isinstance(batch := self.as_batch(batch), PackedBatch):
            own = self.weight_of(Batch(batch.points[None], batch.labels[None])).float()
            mean = self.trainer.strategy.reduce(own.clone(), reduce_op="mean")
            outputs["loss"] = outputs["loss"] * (own / mean).where(mean > 0, 1)
        return outputs

    def parts(self, prediction: Tensor, batch: AnyBatch) -> Iterable[tuple[Tensor, Batch]]:
        return batch.clouds(prediction)

    def describe_samples(self, prediction: Tensor, batch: Batch) -> dict[str, Tensor]:
        points = self._counted(batch.labels).sum()
        return {"points": points[None], "accuracy": self._accuracy(prediction, batch)[None]}

    def evaluate_scene(self, scene: Any) -> dict[str, Any]:
        """Scores are over the points of the file, which count as its samples."""
        points, correct = 0, torch.zeros(1, device=self.device)
        for coordinates, logits, labels in self._scene_predictions(scene):
            self.totals.count("samples", labels.numel())
            self._add_to_totals(logits, Batch(coordinates, labels))
            points += labels.numel()
            correct += (logits.argmax(dim=-1) == labels).sum()
        return {"samples": {"points": torch.tensor([points]), "accuracy": correct / points}}

    def scores(self, totals: dict[str, Tensor]) -> dict[str, Any]:
        confusion = totals["confusion"].double()
        correct = confusion.diagonal()
        iou = correct / (confusion.sum(dim=0) + confusion.sum(dim=1) - correct)
        scores = super().scores(totals)
        return {"mean_iou": float(iou.nanmean()), **scores, "iou": self.by_class(iou)}
