"""Transforms that move points between the clouds of a packed batch."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Generator, Tensor

from layerzoo.data.batches import PackedBatch
from layerzoo.data.scene_transforms import require_packed, take_rows, up_last
from layerzoo.data.transforms import _PLAIN, Geometry, Rotate, Transform, _uniform
from layerzoo.ops import gather_neighbors, knn
from layerzoo.ops._checks import as_count, as_number, as_positive, check_choice


@dataclass
class Mix3D:
    """Merges clouds 0 and 1, 2 and 3 and so on, in this share of batches (Nekrasov et al. 2021).

    The second cloud of a pair is left empty.
    """

    probability: float = 0.8

    def __post_init__(self) -> None:
        as_number("probability", self.probability, 0, 1)

    def __call__(self, batch: Any, generator: Generator) -> Any:
        offsets = require_packed(self, batch).offsets
        merged = offsets.clone()
        merged[1:-1:2] = offsets[2::2]
        is_mixed = _uniform(generator, 0, 1) < self.probability
        return batch._replace(offsets=torch.where(is_mixed, merged, offsets))


@dataclass
class Paste(Transform):
    """Adds to each packed cloud the points of `classes` from `copies` of the next ones.

    They are turned about the up axis, so they keep their distance from a sensor at the origin, and
    with it their density (Xiao et al. 2022). It waits for the device once.
    """

    classes: Sequence[int]
    copies: int = 1

    def __post_init__(self) -> None:
        as_count("copies", self.copies)
        for number in self.classes:
            as_count("each of classes", number)

    def __call__(self, batch: Any, generator: Generator, geometry: Geometry = _PLAIN) -> Any:
        batch = require_packed(self, batch)
        chosen = _where(batch, torch.isin(batch.labels, batch.labels.new_tensor(self.classes)))
        copies = [Rotate()(chosen, generator, geometry) for _ in range(self.copies)]
        return _joined([batch, *copies], range(self.copies + 1))


@dataclass
class Plant(Transform):
    """Adds to each packed cloud the low objects of the next one, standing on its own ground.

    They are turned about the up axis, and keep their height above the ground. It waits for the
    device a few times.

    Args:
        classes: of the objects.
        ground: the class of the terrain.
        max_height: points further above their ground stay behind, such as the crowns of trees.
        reach: so do those that would land further from any ground, seen from above.
        probability: the share of clouds that give their objects.
    """

    classes: Sequence[int]
    ground: int
    max_height: float = 3.0
    reach: float = 0.5
    probability: float = 0.5

    def __post_init__(self) -> None:
        for number in self.classes:
            as_count("each of classes", number)
        as_count("ground", self.ground)
        as_positive("max_height", self.max_height)
        as_positive("reach", self.reach)
        as_number("probability", self.probability, 0, 1)

    def __call__(self, batch: Any, generator: Generator, geometry: Geometry = _PLAIN) -> Any:
        batch, up = require_packed(self, batch), "xyz".index(geometry.up_axis)
        ground = _where(batch, batch.labels == self.ground)
        gives = batch.spread(_uniform(generator, 0, 1, batch.num_clouds) < self.probability)
        is_object = torch.isin(batch.labels, batch.labels.new_tensor(self.classes))
        objects = _where(batch, gives & is_object)

        level, distance = _ground_below(objects, ground, geometry)
        objects.points[:, up] -= level
        objects = _where(objects, distance.isfinite() & (objects.points[:, up] <= self.max_height))

        objects = _joined([Rotate()(objects, generator, geometry)], [1])
        level, distance = _ground_below(objects, ground, geometry)
        objects.points[:, up] += level
        return _joined([batch, _where(objects, distance <= self.reach)], [0, 0])


@dataclass
class SwapBands(Transform):
    """Hands every other band of each packed cloud to the next cloud, in this share of batches.

    Bands are ranges of an angle as a sensor at the origin sees it: of the azimuth (Xiao et al.
    2022) or of the inclination (Kong et al. 2023). Each spans `width` radians, from anywhere.
    """

    angle: Literal["azimuth", "inclination"]
    width: float
    probability: float = 1.0

    def __post_init__(self) -> None:
        check_choice("angle", self.angle, ("azimuth", "inclination"))
        as_positive("width", self.width)
        as_number("probability", self.probability, 0, 1)

    def __call__(self, batch: Any, generator: Generator, geometry: Geometry = _PLAIN) -> Any:
        batch = require_packed(self, batch)
        x, y, z = up_last(batch.points, geometry).unbind(1)
        angles = y.atan2(x) if self.angle == "azimuth" else z.atan2(x.hypot(y))
        start, lot = _uniform(generator, 0, 1, 2)
        moves = ((angles / (2 * self.width) + start) % 1 < 0.5) & (lot < self.probability)
        clouds = torch.arange(batch.num_clouds, device=generator.device)
        return _regrouped(batch, (batch.spread(clouds) + moves) % batch.num_clouds)


def _ground_below(
    objects: PackedBatch, ground: PackedBatch, geometry: Geometry
) -> tuple[Tensor, Tensor]:
    """Seen from above: the level of each point's nearest ground, and its distance, or inf."""
    above, below = (up_last(part.points, geometry) for part in (objects, ground))
    index, squared = knn(
        above[:, :2], below[:, :2], 1, query_offsets=objects.offsets, offsets=ground.offsets
    )
    return gather_neighbors(below, index[:, 0])[:, 2], squared[:, 0].sqrt()


def _where(batch: PackedBatch, chosen: Tensor) -> PackedBatch:
    rows = chosen.nonzero()[:, 0]
    return take_rows(batch, rows, torch.searchsorted(rows, batch.offsets))


def _joined(parts: Sequence[PackedBatch], shifts: Iterable[int]) -> PackedBatch:
    """One batch, in which each part's cloud `b + shift` belongs to cloud `b`."""
    first = parts[0]
    clouds = torch.arange(first.num_clouds, device=first.points.device)
    homes = [part.spread(clouds.roll(shift)) for part, shift in zip(parts, shifts, strict=True)]
    points, labels, _, features = zip(*parts, strict=True)
    joined = first._replace(
        points=torch.cat(points),
        labels=torch.cat(labels),
        features=None if first.features is None else torch.cat(features),
    )
    return _regrouped(joined, torch.cat(homes))


def _regrouped(batch: PackedBatch, homes: Tensor) -> PackedBatch:
    """With each row in the cloud that `homes` names."""
    homes, order = homes.sort(stable=True)
    clouds = torch.arange(batch.num_clouds + 1, device=homes.device)
    return take_rows(batch, order, torch.searchsorted(homes, clouds))
