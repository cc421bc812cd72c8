"""One label a point."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from layerzoo.data.scenes.classes import class_indices
from layerzoo.data.scenes.pieces import voxel_probabilities
from layerzoo.data.scenes.sets import WholeScene
from layerzoo.data.sets import IGNORE, Batch, as_batch
from layerzoo.storage import write_atomically
from layerzoo.training.classification import Classification
from layerzoo.training.confusion_picture import confusion_picture

_POINTS_AT_ONCE = 2**20


class Segmentation(Classification):
    """Scores batches of clouds with a label a point, or whole scenes."""

    monitor = "mean_iou"
    labels_per_point = True

    def evaluate(self, batch: Batch | WholeScene) -> None:
        if isinstance(batch, Batch):
            super().evaluate(batch)
            return
        scene, labels, preprocessing = batch.scene, batch.labels, batch.preprocessing
        probabilities = voxel_probabilities(self.model, scene, preprocessing, self.device)
        logits = probabilities.clamp_(min=torch.finfo(torch.float32).tiny).log_()

        # Scores are over the points of the file, each with the prediction for its voxel.
        for start in range(0, len(scene.voxel_of_point), _POINTS_AT_ONCE):
            rows = slice(start, start + _POINTS_AT_ONCE)
            voxels = scene.voxel_of_point[rows].astype(np.int64)
            truth = class_indices(labels.point_codes[rows], preprocessing.classes)
            counted = (voxels >= 0) & (truth != IGNORE)
            if counted.any():
                voxels, truth = voxels[counted], truth[counted]
                part = as_batch(scene.points[voxels][None], truth[None]).to(self.device)
                prediction = logits[torch.from_numpy(voxels).to(self.device)][None]
                self.count(len(voxels), self.objective(prediction, part))
                self.measure(prediction, part)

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
