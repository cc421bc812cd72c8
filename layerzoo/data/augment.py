"""Random changes to training clouds, a whole batch at a time, on the batch's device."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from layerzoo.data.sets import Batch
from layerzoo.errors import UserError

Axis = Literal["x", "y", "z"]


@dataclass(frozen=True)
class Augmentation:
    """The settings under `data.augment`. Features are reordered with their points, no more."""

    up_axis: Axis = "z"
    rotate: bool = False
    tilt: float = 0.0
    mirror: bool = False
    scale: tuple[float, float] = (1.0, 1.0)
    per_axis: bool = True
    shift: float = 0.0
    jitter: float = 0.0
    shuffle: bool = False

    def __post_init__(self) -> None:
        if not 0 < self.scale[0] <= self.scale[1]:
            raise UserError(
                f"data.augment.scale must be [low, high] with 0 < low <= high, got {self.scale}."
            )
        for key in ("tilt", "shift", "jitter"):
            if getattr(self, key) < 0:
                raise UserError(f"data.augment.{key} must be 0 or more, got {getattr(self, key)}.")

    def __call__(self, batch: Batch, generator: torch.Generator) -> Batch:
        points, labels, features = batch
        count, device = len(points), points.device
        up = "xyz".index(self.up_axis)

        def uniform(low: float, high: float, *shape: int) -> Tensor:
            return torch.empty(shape, device=device).uniform_(low, high, generator=generator)

        def normal(sigma: float, limit: float, *shape: int) -> Tensor:
            noise = torch.empty(shape, device=device).normal_(0, sigma, generator=generator)
            return noise.clamp_(-limit * sigma, limit * sigma)

        if self.mirror:
            signs = torch.ones(count, 1, 3, device=device)
            signs[:, 0, up - 1] = torch.where(uniform(0, 1, count) < 0.5, -1.0, 1.0)
            points = points * signs
        if self.rotate:
            points = _turn(points, up, uniform(0, 2 * math.pi, count, 1))
        if self.tilt:
            for axis in range(3):
                points = _turn(points, axis, normal(self.tilt, 3, count, 1))
        if tuple(self.scale) != (1, 1):
            points = points * uniform(*self.scale, count, 1, 3 if self.per_axis else 1)
        if self.shift:
            points = points + uniform(-self.shift, self.shift, count, 1, 3)
        if self.jitter:
            points = points + normal(self.jitter, 5, *points.shape)
        if self.shuffle:
            order = uniform(0, 1, *points.shape[:2]).argsort(dim=1, stable=True)
            points = points.take_along_dim(order[..., None], dim=1)
            if features is not None:
                features = features.take_along_dim(order[..., None], dim=1)
            if labels.ndim == 2:
                labels = labels.take_along_dim(order, dim=1)
        return Batch(points, labels, features)


def _turn(points: Tensor, axis: int, angle: Tensor) -> Tensor:
    # No matrix product: TF32 would round the coordinates to 10 bits.
    columns = list(points.unbind(-1))
    a, b, cos, sin = columns[axis - 2], columns[axis - 1], angle.cos(), angle.sin()
    columns[axis - 2], columns[axis - 1] = cos * a - sin * b, sin * a + cos * b
    return torch.stack(columns, dim=-1)
