"""Each cloud is its own target."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torchmetrics import MeanMetric, MetricCollection

from layerzoo.data.sets import Batch
from layerzoo.errors import UserError
from layerzoo.ops import chamfer_distance, knn
from layerzoo.training.gallery import Gallery
from layerzoo.training.task import Task

MATCH_RADIUS = 0.02  # as a share of the diagonal of the target's bounding box


def f_score(prediction: Tensor, target: Tensor) -> Tensor:
    """(B,): the harmonic mean of the shares of each cloud's points that match the other cloud."""
    low, high = target.aminmax(dim=1, keepdim=True)
    squared_radius = MATCH_RADIUS**2 * (high - low).square().sum(dim=2, keepdim=True)
    precision, recall = (
        (knn(query, points, 1).squared_distance <= squared_radius).float().mean(dim=(1, 2))
        for query, points in ((prediction, target), (target, prediction))
    )
    return (2 * precision * recall / (precision + recall)).nan_to_num(0.0)


class Reconstruction(Task):
    """Scored by chamfer distance and F-score whatever the loss, so that runs can be compared."""

    monitor = "chamfer"
    higher_is_better = False

    def objective(self, prediction: Tensor, batch: Batch) -> Tensor:
        if prediction.ndim != 3 or prediction.shape[::2] != batch.points.shape[::2]:
            raise UserError(
                f"The model must return points of shape ({len(batch.points)}, M, 3), got "
                f"{tuple(prediction.shape)}. Give its constructor task and num_points arguments."
            )
        return self.loss(prediction, batch.points)

    def make_metrics(self) -> MetricCollection:
        means = {
            name: MeanMetric(nan_strategy="disable").set_dtype(torch.float64)
            for name in ("chamfer", "f_score")
        }
        return MetricCollection(dict(means), compute_groups=False)

    def on_validation_epoch_start(self) -> None:
        super().on_validation_epoch_start()
        self._gallery = Gallery()

    def measure(self, prediction: Tensor, batch: Batch) -> None:
        self.metrics["chamfer"].update(chamfer_distance(prediction, batch.points, reduction="none"))
        self.metrics["f_score"].update(f_score(prediction, batch.points))
        self._gallery.offer(batch.points, prediction)

    def scores(self) -> dict[str, Any]:
        return {name: float(mean) for name, mean in self.metrics.compute().items()}

    def save_artifacts(self, folder: Path) -> None:
        self._gallery.save(
            folder / "reconstructions.png", self.description.preprocessing["up_axis"]
        )
