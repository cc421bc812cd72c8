"""A batch of clouds, padded or packed."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from layerzoo.errors import UserError

IGNORE = -100
"""The label of a point that enters neither the loss nor the metrics."""


class Batch(NamedTuple):
    """Points (B, N, 3), labels, and extra features (B, N, C) if there are any.

    Labels are classes (B,) or (B, N), float targets (B, ...), or (B, 0) where there are none.
    """

    points: Tensor
    labels: Tensor
    features: Tensor | None = None

    @property
    def num_clouds(self) -> int:
        return len(self.points)

    @property
    def labels_per_point(self) -> bool:
        return self.labels.shape[:2] == self.points.shape[:2]

    def to(self, device: torch.device) -> "Batch":
        return Batch(*_moved(self, device))

    def rows(self, index: Tensor | slice) -> "Batch":
        features = None if self.features is None else self.features[index]
        return Batch(self.points[index], self.labels[index], features)

    def spread(self, values: Tensor) -> Tensor:
        """Values (B, ...) of the clouds, shaped to broadcast over their points."""
        return values[:, None]

    def clouds(self, values: Tensor) -> Iterator[tuple[Tensor, "Batch"]]:
        """Each cloud's part of `values`, and the cloud itself, as batches of one."""
        for cloud in range(self.num_clouds):
            yield values[cloud : cloud + 1], self.rows(slice(cloud, cloud + 1))


class PackedBatch(NamedTuple):
    """Clouds of any sizes, row after row: cloud `b` is rows `offsets[b]` to `offsets[b + 1]`.

    Points are (P, 3), labels (P, ...) or (B, ...), offsets (B + 1,) and features (P, C).
    """

    points: Tensor
    labels: Tensor
    offsets: Tensor
    features: Tensor | None = None

    @property
    def num_clouds(self) -> int:
        return len(self.offsets) - 1

    @property
    def labels_per_point(self) -> bool:
        return len(self.labels) == len(self.points)

    def to(self, device: torch.device) -> "PackedBatch":
        return PackedBatch(*_moved(self, device))

    def spread(self, values: Tensor) -> Tensor:
        """Values (B, ...) of the clouds, repeated for their points."""
        return values.repeat_interleave(self.offsets.diff(), dim=0, output_size=len(self.points))

    def clouds(self, values: Tensor) -> Iterator[tuple[Tensor, Batch]]:
        """Each cloud's part of `values`, and the cloud itself, as padded batches of one.

        This waits for the device.
        """
        for cloud, (start, end) in enumerate(pairwise(self.offsets.tolist())):
            part, labels = (
                whole[None, start:end] if len(whole) == len(self.points) else whole[None, cloud]
                for whole in (values, self.labels)
            )
            features = None if self.features is None else self.features[None, start:end]
            yield part, Batch(self.points[None, start:end], labels, features)


AnyBatch = Batch | PackedBatch


def to_batch(given: Any) -> AnyBatch:
    """From what a DataLoader yields."""
    if isinstance(given, Batch | PackedBatch):
        return given
    points, labels, features = parts_of(given)
    if not isinstance(points, Tensor):
        raise UserError(f"A batch's points must be a tensor, got {type(points).__name__}.")
    offsets = given.get("offsets") if isinstance(given, Mapping) else None
    if labels is None:
        labels = _no_labels(len(points) if offsets is None else len(offsets) - 1, points)
    if offsets is None:
        return Batch(points, labels, features)
    return PackedBatch(points, labels, offsets, features)


def parts_of(given: Any) -> tuple[Any, Any, Any]:
    """The points, labels and features of a sample or a batch; None for those that it lacks."""
    if isinstance(given, Mapping) and "points" in given:
        return given["points"], given.get("labels"), given.get("features")
    if isinstance(given, Tensor | np.ndarray):
        return given, None, None
    if isinstance(given, list | tuple) and 1 <= len(given) <= 3:
        points, labels, features = (*given, None, None)[:3]
        return points, labels, features
    found = f"the keys {list(given)}" if isinstance(given, Mapping) else f"a {type(given).__name__}"
    raise UserError(
        "Clouds come as (points, labels), as (points, labels, features) or as a mapping with "
        f"those keys; got {found}."
    )


def as_batch(points: Any, labels: Any = None, features: Any = None) -> Batch:
    """Checked tensors: float32, and int64 for labels that can be classes."""
    points = torch.as_tensor(points).float()
    if points.ndim != 3 or points.shape[2] != 3:
        raise UserError(f"points must have shape (clouds, points, 3), got {tuple(points.shape)}.")
    labels = _no_labels(len(points), points) if labels is None else torch.as_tensor(labels)
    fits_classes = labels.shape in (points.shape[:1], points.shape[:2], (len(points), 0))
    is_float = labels.is_floating_point()
    if not fits_classes and not (is_float and labels.shape[:1] == points.shape[:1]):
        raise UserError(
            f"labels must have shape {tuple(points.shape[:1])} or {tuple(points.shape[:2])}, one "
            f"a cloud or one a point, or be floats with a row a cloud; got {tuple(labels.shape)}."
        )
    whole = fits_classes and (not is_float or torch.equal(labels, labels.long().to(labels.dtype)))
    if features is not None:
        features = torch.as_tensor(features).float()
        if features.ndim != 3 or features.shape[:2] != points.shape[:2]:
            raise UserError(
                f"features must have shape ({len(points)}, {points.shape[1]}, channels), "
                f"got {tuple(features.shape)}."
            )
    return Batch(points, labels.long() if whole else labels.float(), features)


def collate(samples: Sequence[Any], num_classes: int, *, packed: bool = False) -> AnyBatch:
    """One checked batch from single clouds."""
    clouds = [
        as_batch(*(None if part is None else _row(part) for part in parts_of(sample)))
        for sample in samples
    ]
    for cloud in clouds:
        check_values(cloud, num_classes, "A sample")
    sizes = [cloud.points.shape[1] for cloud in clouds]
    if not packed and min(sizes) != max(sizes):
        raise UserError(
            f"The clouds of a batch must be of one size, got {min(sizes)} and {max(sizes)} "
            "points. Sample or pad them to data.num_points, or set data.packed=true."
        )
    per_point = all(cloud.labels_per_point for cloud in clouds)

    def join(parts: Sequence[Any], by_point: bool) -> Any:
        if parts[0] is not None:
            return torch.cat(list(parts), dim=1)[0] if by_point else torch.cat(list(parts))

    by_point = (packed, packed and per_point, packed)
    points, labels, features = map(join, zip(*clouds, strict=True), by_point)
    if not packed:
        return Batch(points, labels, features)
    return PackedBatch(points, labels, torch.tensor([0, *sizes]).cumsum(0), features)


def pack(batch: Batch) -> PackedBatch:
    points, labels, features = batch
    return PackedBatch(
        points.flatten(0, 1),
        labels.flatten(0, 1) if batch.labels_per_point else labels,
        torch.arange(len(points) + 1, device=points.device) * points.shape[1],
        None if features is None else features.flatten(0, 1),
    )


def check_values(batch: Batch, num_classes: int, where: str) -> None:
    """Refuse, on the host, what would become a device-side assertion or a NaN loss."""
    labels = batch.labels
    if num_classes and labels.ndim <= 2:
        if labels.is_floating_point():
            raise UserError(f"{where}'s labels must be whole numbers: indices into class_names.")
        wrong = (labels < 0) | (labels >= num_classes)
        if labels.ndim == 2:
            wrong &= labels != IGNORE
        if wrong.any():
            raise UserError(
                f"{where} has the label {int(labels[wrong][0])}, but its {num_classes} classes are "
                f"numbered 0 to {num_classes - 1}. Correct the label or the list of class names."
            )
    for name, values in zip(("coordinates", "targets", "features"), batch, strict=True):
        if values is not None and not np.isfinite(values.detach().cpu().numpy()).all():
            raise UserError(f"{where} has NaN or infinite {name}. Remove or replace those points.")


def _row(part: Any) -> Tensor:
    # Through a copy, as torch takes neither read-only nor reversed arrays.
    return (part if isinstance(part, Tensor) else torch.from_numpy(np.array(part)))[None]


def _no_labels(clouds: int, like: Tensor) -> Tensor:
    return like.new_zeros((clouds, 0), dtype=torch.long)


def _moved(parts: Sequence[Tensor | None], device: torch.device) -> Iterator[Any]:
    return (None if part is None else part.to(device, non_blocking=True) for part in parts)
