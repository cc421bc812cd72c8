"""The usual augmentation, as a few switches."""

from dataclasses import dataclass
from typing import Any

from torch import Generator

from layerzoo.data.transforms import (
    Axis,
    Geometry,
    Jitter,
    Mirror,
    Rotate,
    Scale,
    Shift,
    Shuffle,
    Tilt,
    Transform,
)
from layerzoo.errors import UserError

__all__ = ["Augmentation", "Axis"]


@dataclass
class Augmentation(Transform):
    """The usual transforms in their usual order: the settings under `data.augment`."""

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

    def steps(self) -> list[Transform]:
        wanted = [
            (self.mirror, Mirror("xyz"["xyz".index(self.up_axis) - 1])),
            (self.rotate, Rotate(self.up_axis)),
            (self.tilt, Tilt(self.tilt)),
            (tuple(self.scale) != (1, 1), Scale(*self.scale, self.per_axis)),
            (self.shift, Shift(self.shift)),
            (self.jitter, Jitter(self.jitter)),
            (self.shuffle, Shuffle()),
        ]
        return [step for is_on, step in wanted if is_on]

    def __call__(self, batch: Any, generator: Generator, geometry: Geometry | None = None) -> Any:
        for step in self.steps():
            batch = step(batch, generator, geometry or Geometry())
        return batch
