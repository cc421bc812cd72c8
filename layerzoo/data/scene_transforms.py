"""The transforms of the scene networks' recipes. Like the others, they run on the device."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from layerzoo.data.batches import AnyBatch, Batch, PackedBatch
from layerzoo.data.bounds import check_bounds, clamped
from layerzoo.data.transforms import _PLAIN, Geometry, Shuffle, Transform, _uniform
from layerzoo.errors import UserError
from layerzoo.ops import reduce_segments, voxelize
from layerzoo.ops._checks import as_count, as_list, as_number, as_positive

# Noise in space repeats after this many cells, so that no cloud's extent has to be known.
_NOISE_CELLS = 48


@dataclass
class Voxelize(Transform):
    """Keeps one random point of each voxel of a packed batch. It waits for the device once.

    A scene network finds its voxels by itself. With this before it, each voxel counts once in the
    loss, and shows another of its points at every step.
    """

    size: float

    def __post_init__(self) -> None:
        as_positive("size", self.size)

    def __call__(self, batch: Any, generator: Generator, geometry: Geometry = _PLAIN) -> Any:
        batch = require_packed(self, batch)
        voxels = voxelize(batch.points, self.size, offsets=batch.offsets)
        rows = torch.arange(len(batch.points), device=generator.device)
        # A lot above each row's number, in the 53 bits that float64 holds exactly.
        lots = torch.randint(2**20, rows.shape, generator=generator, device=rows.device)
        winners = voxels.pool((lots * 2**32 + rows).double(), "max").long() % 2**32
        return take_rows(batch, winners, voxels.offsets)


@dataclass
class Clamp(Transform):
    """Moves points outside a box onto it. `bounds` are its lowest and highest corner, or None."""

    bounds: Sequence[Sequence[float]] | None

    def __post_init__(self) -> None:
        check_bounds("bounds", self.bounds)

    def __call__(self, batch: Any, generator: Generator, geometry: Geometry = _PLAIN) -> Any:
        return batch._replace(points=clamped(batch.points, self.bounds))


@dataclass
class Elastic(Transform):
    """Bends clouds by smooth noise on a grid of `granularity`, times `magnitude`.

    Points move by about an eighth of `magnitude` along each axis. Vector fields stay as they are.
    """

    granularity: float
    magnitude: float
    probability: float = 1.0

    def __post_init__(self) -> None:
        as_positive("granularity", self.granularity)
        as_number("magnitude", self.magnitude, 0)
        as_number("probability", self.probability, 0, 1)

    def __call__(self, batch: Any, generator: Generator, geometry: Geometry = _PLAIN) -> Any:
        count, cells = batch.num_clouds, _NOISE_CELLS
        noise = torch.randn(1, 3, cells, cells, cells, generator=generator, device=generator.device)
        # Two box filters, and one cell more than a period, to interpolate across its end.
        noise = F.pad(noise, (2, 3) * 3, mode="circular")
        noise = F.avg_pool3d(F.avg_pool3d(noise, 3, stride=1), 3, stride=1)
        places = batch.points / self.granularity + batch.spread(
            _uniform(generator, 0, cells, count, 3)
        )
        grid = (places % cells * (2 / cells) - 1).view(1, 1, 1, -1, 3)
        moves = F.grid_sample(noise, grid, align_corners=True).view(3, -1).T
        sizes = self.magnitude * (_uniform(generator, 0, 1, count, 1) < self.probability)
        return batch._replace(
            points=batch.points + moves.reshape(places.shape) * batch.spread(sizes)
        )


@dataclass
class Color(Transform):
    """Changes the contrast and tint of each packed cloud, and adds noise to each point's colour.

    Amounts are shares of the range that a channel has in the batch, so colours may have any unit.

    Args:
        columns: of the features; negative ones count from the last.
        contrast: the share of clouds whose colours are stretched, part of the way, to that range.
        shift: the most by which a cloud's channel moves.
        noise: the deviation at each point.
    """

    columns: Sequence[int] = (0, 1, 2)
    contrast: float = 0.2
    shift: float = 0.05
    noise: float = 0.05

    def __post_init__(self) -> None:
        for name in ("contrast", "shift", "noise"):
            as_number(name, getattr(self, name), 0, 1)
        _check_columns(self.columns)

    def __call__(self, batch: Any, generator: Generator, geometry: Geometry = _PLAIN) -> Any:
        batch = require_packed(self, batch)
        _require_columns(self, batch, self.columns)
        if len(batch.points) == 0:
            return batch
        colors = torch.stack([batch.features[:, column] for column in self.columns], dim=1)
        low, high = colors.aminmax(dim=0)
        count, span = batch.num_clouds, high - low
        darkest, lightest = (
            batch.spread(reduce_segments(colors, batch.offsets, end)) for end in ("min", "max")
        )
        stretched = low + (colors - darkest) / (lightest - darkest) * span
        blend, lot = _uniform(generator, 0, 1, 2, count, 1)
        blend = batch.spread(blend * (lot < self.contrast))
        colors = colors.lerp(stretched.where(lightest > darkest, colors), blend)
        shifts = batch.spread(_uniform(generator, -self.shift, self.shift, count, colors.shape[1]))
        noise = torch.randn(colors.shape, generator=generator, device=generator.device)
        colors = (colors + (shifts + self.noise * noise) * span).clamp(low, high)
        features = batch.features.clone()
        for column, values in zip(self.columns, colors.unbind(1), strict=True):
            features[:, column] = values
        return batch._replace(features=features)


@dataclass
class DropFeatures(Transform):
    """Sets features to 0, the mean of standardised ones, so that a model can't lean on them alone.

    Args:
        columns: of the features; negative ones count from the last.
        probability: the share of clouds, or of patches, that lose them.
        patch_size: the side of the squares, seen from above, that are decided apart.
        together: if False, each column is decided apart too.
    """

    columns: Sequence[int]
    probability: float = 0.2
    patch_size: float | None = None
    together: bool = True

    def __post_init__(self) -> None:
        _check_columns(self.columns)
        as_number("probability", self.probability, 0, 1)
        if self.patch_size is not None:
            as_positive("patch_size", self.patch_size)

    def __call__(self, batch: Any, generator: Generator, geometry: Geometry = _PLAIN) -> Any:
        _require_columns(self, batch, self.columns)
        count, side = batch.num_clouds, 1 if self.patch_size is None else _NOISE_CELLS
        lots = _uniform(generator, 0, 1, count, side, side, len(self.columns))
        plan = up_last(batch.points, geometry)[..., :2]
        corners = batch.spread(_uniform(generator, 0, 1, count, 2))
        x, y = ((plan / (self.patch_size or 1) + corners).floor().long() % side).unbind(-1)
        clouds = batch.spread(torch.arange(count, device=generator.device))
        dropped = lots[clouds, x, y] < self.probability
        features = batch.features.clone()
        for place, column in enumerate(self.columns):
            features[..., column].masked_fill_(dropped[..., 0 if self.together else place], 0)
        return batch._replace(features=features)


@dataclass
class Subsample(Transform):
    """Keeps `count` random points of each padded cloud."""

    count: int

    def __post_init__(self) -> None:
        as_count("count", self.count, 1)

    def __call__(self, batch: Any, generator: Generator, geometry: Geometry = _PLAIN) -> Any:
        if not isinstance(batch, Batch):
            raise UserError("Subsample takes padded batches. Set data.packed=false, or drop it.")
        points, labels, features = Shuffle()(batch, generator)
        return Batch(
            points[:, : self.count].contiguous(),
            labels[:, : self.count].contiguous() if batch.labels_per_point else labels,
            None if features is None else features[:, : self.count].contiguous(),
        )


def require_packed(transform: object, batch: AnyBatch) -> Any:
    if not isinstance(batch, PackedBatch) or not batch.labels_per_point:
        raise UserError(
            f"{type(transform).__name__} takes packed batches with a label for each point. "
            "Set data.packed=true, or drop it from data.transforms."
        )
    return batch


def _check_columns(columns: Sequence[int]) -> None:
    for column in as_list("columns", columns):
        as_count("each of columns", column, -sys.maxsize)


def _require_columns(transform: object, batch: AnyBatch, columns: Sequence[int]) -> None:
    width = 0 if batch.features is None else batch.features.shape[-1]
    if not -width <= min(columns) <= max(columns) < width:
        raise UserError(
            f"{type(transform).__name__} changes the columns {list(columns)}, but there are "
            f"{width} features."
        )


def up_last(points: Tensor, geometry: Geometry) -> Tensor:
    return points.roll(2 - "xyz".index(geometry.up_axis), dims=-1)


def take_rows(batch: PackedBatch, rows: Tensor, offsets: Tensor) -> PackedBatch:
    features = None if batch.features is None else batch.features[rows]
    return PackedBatch(batch.points[rows], batch.labels[rows], offsets, features)
