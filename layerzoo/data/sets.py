"""What a data source hands to the trainer."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from layerzoo.errors import UserError

IGNORE = -100
"""The label of a point that enters neither the loss nor the metrics."""


class Batch(NamedTuple):
    """Points (B, N, 3), labels (B,) or (B, N), and extra features (B, N, C) if there are any."""

    points: Tensor
    labels: Tensor
    features: Tensor | None = None

    def to(self, device: torch.device) -> "Batch":
        points, labels, features = self
        return Batch(
            points.to(device, non_blocking=True),
            labels.to(device, non_blocking=True),
            None if features is None else features.to(device, non_blocking=True),
        )

    def rows(self, index: Tensor | slice) -> "Batch":
        features = None if self.features is None else self.features[index]
        return Batch(self.points[index], self.labels[index], features)


class CloudSet:
    """S clouds in memory, from arrays or tensors. The trainer keeps them on the device.

    `points` is (S, N, 3), `labels` (S,) or (S, N) class indices, `features` (S, N, C).
    """

    def __init__(self, points: Any, labels: Any, features: Any = None) -> None:
        self.clouds = as_batch(points, labels, features)

    def __len__(self) -> int:
        return len(self.clouds.points)


class StreamedSet(ABC):
    """Samples made on demand, in `data.num_workers` processes: crops of large scenes, say."""

    batch_size: int | None = None
    """Replaces `data.batch_size` for this set; 1 lets its samples differ in size."""

    @abstractmethod
    def __len__(self) -> int:
        """Samples in an epoch."""

    @abstractmethod
    def sample(self, index: int, rng: np.random.Generator) -> tuple[Any, ...]:
        """`(points, labels)` or `(points, labels, features)` of one cloud.

        Draw all randomness from `rng`: it is keyed on the seed, the epoch and `index` in training,
        and on `index` alone in evaluation, which makes runs repeatable and resumable.
        """


Samples = CloudSet | StreamedSet

EvaluationSamples = Samples | Sequence[Any]
"""The items of a plain sequence, such as whole scenes, go to the task one by one, as they are."""


@dataclass
class Splits:
    """The result of a data source: the function that a `data` config names as its `_target_`."""

    train: Samples | None
    """None will do when the source was called with `test_only=True`."""
    test: EvaluationSamples
    class_names: list[str]
    val: EvaluationSamples | None = None
    task: str = "classification"
    """What `task=auto` means for this data."""
    preprocessing: dict[str, Any] = field(default_factory=dict)
    """Plain values that inference needs to prepare a new cloud. Checkpoints keep them."""
    class_counts: list[int] | None = None
    """Training labels per class, for `loss.weight=balanced`. Counted for a `CloudSet`."""


def as_batch(points: Any, labels: Any, features: Any = None) -> Batch:
    """Checked float32 and int64 tensors."""
    points, labels = torch.as_tensor(points).float(), torch.as_tensor(labels)
    if points.ndim != 3 or points.shape[2] != 3:
        raise UserError(f"points must have shape (clouds, points, 3), got {tuple(points.shape)}.")
    if labels.shape not in (points.shape[:1], points.shape[:2]):
        raise UserError(
            f"labels must have shape {tuple(points.shape[:1])} or {tuple(points.shape[:2])}, "
            f"one a cloud or one a point, got {tuple(labels.shape)}."
        )
    if labels.is_floating_point() and not torch.equal(labels, labels.round()):
        raise UserError("labels must be whole numbers: indices into the class names.")
    if features is not None:
        features = torch.as_tensor(features).float()
        if features.ndim != 3 or features.shape[:2] != points.shape[:2]:
            raise UserError(
                f"features must have shape ({len(points)}, {points.shape[1]}, channels), "
                f"got {tuple(features.shape)}."
            )
    return Batch(points, labels.long(), features)


def check_values(batch: Batch, num_classes: int, where: str) -> None:
    """Refuse, on the host, what would become a device-side assertion or a NaN loss."""
    labels = batch.labels
    wrong = (labels < 0) | (labels >= num_classes)
    if labels.ndim == 2:
        wrong &= labels != IGNORE
    if wrong.any():
        raise UserError(
            f"{where} has the label {int(labels[wrong][0])}, but its {num_classes} classes are "
            f"numbered 0 to {num_classes - 1}. Correct the label or the list of class names."
        )
    for name, values in (("coordinates", batch.points), ("features", batch.features)):
        if values is not None and not np.isfinite(values.cpu().numpy()).all():
            raise UserError(f"{where} has NaN or infinite {name}. Remove or replace those points.")
