"""One label a point."""

from pathlib import Path
from typing import Any

import numpy as np

from layerzoo.data.scenes.sets import WholeScene
from layerzoo.data.sets import Batch
from layerzoo.storage import write_atomically
from layerzoo.training.classification import Classification
from layerzoo.training.confusion_picture import confusion_picture


class Segmentation(Classification):
    """Scores batches of clouds with a label a point, or whole scenes."""

    monitor = "mean_iou"
    labels_per_point = True

    def evaluate(self, batch: Batch | WholeScene) -> None:
        if isinstance(batch, Batch):
            super().evaluate(batch)
            return
        for points, logits, labels in batch.predictions(self.model, self.device):
            self.count(labels.numel(), self.objective(logits, Batch(points, labels)))
            self.measure(logits, Batch(points, labels))

    def scores(self) -> dict[str, Any]:
        scores = super().scores()
        self._confusion = confusion = self.metrics.compute().cpu().numpy()
        correct = confusion.diagonal()
        union = confusion.sum(axis=0) + confusion.sum(axis=1) - correct
        names = self.description.class_names
        iou = {name: float(correct[i] / union[i]) for i, name in enumerate(names) if union[i]}
        return {"mean_iou": float(np.mean(list(iou.values()))), **scores, "iou": iou}

    def save_artifacts(self, folder: Path) -> None:
        picture = confusion_picture(self._confusion, self.description.class_names)
        write_atomically(folder / "confusion.png", picture)
