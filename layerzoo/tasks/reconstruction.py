"""A cloud from a cloud: an autoencoder, or completion."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from layerzoo.data.batches import AnyBatch, Batch, PackedBatch
from layerzoo.errors import UserError
from layerzoo.nn import ChamferLoss
from layerzoo.ops import chamfer_distance, knn
from layerzoo.tasks.task import Task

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


def target_of(batch: Batch) -> Tensor:
    return batch.labels if batch.labels.ndim == 3 else batch.points


class Reconstruction(Task):
    """Points (B, M, 3) against the labels if those are clouds, and otherwise against the input.

    The default loss is the chamfer distance. Whatever the loss, the scores are `chamfer` and
    `f_score`, so that runs can be compared.
    """

    kind: ClassVar[str] = "reconstruction"
    monitor: ClassVar[str] = "val/chamfer"
    score_names: ClassVar[tuple[str, ...]] = ("loss", "chamfer", "f_score")

    def default_loss(self) -> nn.Module:
        return ChamferLoss()

    def objective(self, prediction: Tensor, batch: AnyBatch) -> Tensor:
        if isinstance(batch, PackedBatch):
            return torch.stack(
                [self.objective(*cloud) for cloud in batch.clouds(prediction)]
            ).mean()
        if prediction.ndim != 3 or prediction.shape[::2] != batch.points.shape[::2]:
            raise UserError(
                f"The model must return points of shape ({len(batch.points)}, M, 3), got "
                f"{tuple(prediction.shape)}. Give its constructor task and num_points arguments."
            )
        return self.loss(prediction, target_of(batch))

    def measure(self, prediction: Tensor, batch: Batch) -> dict[str, Tensor]:
        target = target_of(batch)
        return {
            "chamfer": chamfer_distance(prediction, target, reduction="none"),
            "f_score": f_score(prediction, target),
        }
