"""Random changes to training clouds, a whole batch at a time, on the batch's device."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import torch
from torch import Generator, Tensor

from layerzoo.data.batches import AnyBatch, PackedBatch
from layerzoo.data.sets import TargetKind

Axis = Literal["x", "y", "z"]


@dataclass(frozen=True)
class Geometry:
    """What a transform must know of a batch: which way is up, and what else lies in space."""

    up_axis: Axis = "z"
    vector_columns: Sequence[Sequence[int]] = ()
    """Triples of the features' columns that hold directions, such as normals."""
    target_kind: TargetKind = "values"


_PLAIN = Geometry()


# No transform is a frozen dataclass, which Lightning's loggers refuse among hyperparameters.
class Transform(ABC):
    """A change that treats each cloud by itself, padded or packed.

    A list of transforms may also hold any other callable that takes `(batch, generator)`.
    """

    @abstractmethod
    def __call__(self, batch: Any, generator: Generator, geometry: Geometry = _PLAIN) -> Any:
        """The changed batch. All randomness comes from `generator`."""


@dataclass
class LinearTransform(Transform):
    """Multiplies each cloud by a matrix, with `probability`. A subclass supplies `matrices`.

    Vector fields stay perpendicular to the surface and keep their length, as normals must.
    """

    _: KW_ONLY
    probability: float = 1.0

    @abstractmethod
    def matrices(self, count: int, generator: Generator, up: int) -> Tensor:
        """(count, 3, 3), on the generator's device. `up` is the number of the up axis."""

    def __post_init__(self) -> None:
        if not 0 <= self.probability <= 1:
            raise ValueError(f"probability must be between 0 and 1, got {self.probability}")

    def draw(self, count: int, generator: Generator, up_axis: Axis) -> Tensor:
        matrices = self.matrices(count, generator, "xyz".index(up_axis))
        if self.probability == 1:
            return matrices
        chosen = _uniform(generator, 0, 1, count, 1, 1) < self.probability
        return torch.where(chosen, matrices, torch.eye(3, device=generator.device))

    def __call__(self, batch: Any, generator: Generator, geometry: Geometry = _PLAIN) -> Any:
        return multiply(batch, self.draw(batch.num_clouds, generator, geometry.up_axis), geometry)


@dataclass
class Mirror(LinearTransform):
    """Flips each of `axes`, such as "xy", in half of the clouds; by default a horizontal one."""

    axes: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not set(self.axes or "") <= set("xyz"):
            raise ValueError(f"axes must be letters of xyz, got {self.axes!r}")

    def matrices(self, count: int, generator: Generator, up: int) -> Tensor:
        signs = torch.ones(count, 3, device=generator.device)
        for axis in map("xyz".index, self.axes) if self.axes else [up - 1]:
            signs[:, axis] = torch.where(_uniform(generator, 0, 1, count) < 0.5, -1.0, 1.0)
        return signs.diag_embed()


@dataclass
class Rotate(LinearTransform):
    """Turns about `axis`, by default the up axis: by any angle, or within ±`max_angle` radians."""

    axis: Axis | None = None
    max_angle: float | None = None

    def matrices(self, count: int, generator: Generator, up: int) -> Tensor:
        limits = (0, 2 * math.pi) if self.max_angle is None else (-self.max_angle, self.max_angle)
        axis = up if self.axis is None else "xyz".index(self.axis)
        return _turns(axis, _uniform(generator, min(limits), max(limits), count))


@dataclass
class Tilt(LinearTransform):
    """Turns about each axis by a normal angle of this deviation (radians), cut at 3 deviations."""

    deviation: float

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_not_negative(deviation=self.deviation)

    def matrices(self, count: int, generator: Generator, up: int) -> Tensor:
        x, y, z = (_turns(axis, _normal(generator, self.deviation, 3, count)) for axis in range(3))
        return product(z, product(y, x))


@dataclass
class Scale(LinearTransform):
    """Scales by a factor between `low` and `high`, drawn for each axis or for all."""

    low: float
    high: float
    per_axis: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.low <= self.high:
            raise ValueError(f"low must be above 0 and at most high, got {self.low}, {self.high}")

    def matrices(self, count: int, generator: Generator, up: int) -> Tensor:
        factors = _uniform(generator, self.low, self.high, count, 3 if self.per_axis else 1)
        return factors.expand(-1, 3).diag_embed()


@dataclass
class Shift(Transform):
    """Moves each cloud by up to `distance` along each axis."""

    distance: float

    def __post_init__(self) -> None:
        _require_not_negative(distance=self.distance)

    def __call__(self, batch: Any, generator: Generator, geometry: Geometry = _PLAIN) -> Any:
        shifts = _uniform(generator, -self.distance, self.distance, batch.num_clouds, 3)
        if geometry.target_kind == "points":
            batch = batch._replace(labels=batch.labels + _for_labels(batch, shifts))
        return batch._replace(points=batch.points + batch.spread(shifts))


@dataclass
class Jitter(Transform):
    """Adds normal noise to each point, cut at `limit` deviations."""

    deviation: float
    limit: float = 5.0

    def __post_init__(self) -> None:
        _require_not_negative(deviation=self.deviation, limit=self.limit)

    def __call__(self, batch: Any, generator: Generator, geometry: Geometry = _PLAIN) -> Any:
        noise = _normal(generator, self.deviation, self.limit, *batch.points.shape)
        return batch._replace(points=batch.points + noise)


@dataclass
class Shuffle(Transform):
    """Reorders the points of each cloud, with their features and labels."""

    def __call__(self, batch: Any, generator: Generator, geometry: Geometry = _PLAIN) -> Any:
        order = _uniform(generator, 0, 1, *batch.points.shape[:-1]).argsort(dim=-1, stable=True)
        clouds = torch.arange(batch.num_clouds, device=order.device)
        rows: tuple[Tensor, ...] = clouds[:, None], order
        if isinstance(batch, PackedBatch):
            rows = (order[batch.spread(clouds)[order].argsort(stable=True)],)
        return batch._replace(
            points=batch.points[rows],
            labels=batch.labels[rows] if batch.labels_per_point else batch.labels,
            features=None if batch.features is None else batch.features[rows],
        )


def multiply(batch: AnyBatch, matrices: Tensor, geometry: Geometry) -> AnyBatch:
    """Each cloud under its matrix (B, 3, 3), with its vector fields and targets."""
    points, labels, features = batch.points, batch.labels, batch.features
    if features is not None and geometry.vector_columns:
        features, for_normals = features.clone(), batch.spread(_for_normals(matrices))
        for columns in geometry.vector_columns:
            vectors = torch.stack([features[..., column] for column in columns], dim=-1)
            for column, values in zip(columns, _turn(for_normals, vectors).unbind(-1), strict=True):
                features[..., column] = values
    if geometry.target_kind == "normals":
        labels = _turn(_for_labels(batch, _for_normals(matrices)), labels)
    elif geometry.target_kind != "values":
        labels = _apply(_for_labels(batch, matrices), labels)
    points = _apply(batch.spread(matrices), points)
    return batch._replace(points=points, labels=labels, features=features)


def product(second: Tensor, first: Tensor) -> Tensor:
    return _apply(second[:, None], first.mT).mT


def _apply(matrices: Tensor, vectors: Tensor) -> Tensor:
    # No matrix product: TF32 would round the coordinates to 10 bits.
    x, y, z = vectors[..., None].unbind(-2)
    return (matrices[..., 0] * x).addcmul_(matrices[..., 1], y).addcmul_(matrices[..., 2], z)


def _turn(matrices: Tensor, normals: Tensor) -> Tensor:
    turned = torch.nn.functional.normalize(_apply(matrices, normals), dim=-1, eps=1e-30)
    return turned * normals.norm(dim=-1, keepdim=True)


def _for_normals(matrices: Tensor) -> Tensor:
    """A positive multiple of the inverse transpose."""
    cofactors = torch.linalg.cross(matrices.roll(-1, dims=1), matrices.roll(-2, dims=1))
    return cofactors * (cofactors[:, 0] * matrices[:, 0]).sum(dim=1).sign()[:, None, None]


def _for_labels(batch: AnyBatch, values: Tensor) -> Tensor:
    if batch.labels.ndim == 3:
        return values[:, None]
    by_point = isinstance(batch, PackedBatch) and batch.labels_per_point
    return batch.spread(values) if by_point else values


def _turns(axis: int, angles: Tensor) -> Tensor:
    matrices = angles.new_zeros(len(angles), 3, 3)
    a, b = axis - 2, axis - 1
    matrices[:, axis, axis].fill_(1)
    matrices[:, a, a] = matrices[:, b, b] = angles.cos()
    matrices[:, a, b], matrices[:, b, a] = -angles.sin(), angles.sin()
    return matrices


def _uniform(generator: Generator, low: float, high: float, *shape: int) -> Tensor:
    return torch.empty(shape, device=generator.device).uniform_(low, high, generator=generator)


def _normal(generator: Generator, deviation: float, limit: float, *shape: int) -> Tensor:
    noise = torch.empty(shape, device=generator.device).normal_(0, deviation, generator=generator)
    return noise.clamp_(-limit * deviation, limit * deviation)


def _require_not_negative(**settings: float) -> None:
    for name, value in settings.items():
        if not value >= 0:
            raise ValueError(f"{name} must be 0 or more, got {value}")
