"""A scan made ready for cutting into crops: thinned, sorted by place, with its features."""

from dataclasses import dataclass

import numpy as np

from layerzoo.data.scenes.grid import Plan, thin
from layerzoo.data.scenes.terrain import HEIGHT_SCALES, ground_heights
from layerzoo.errors import UserError
from layerzoo.io import PointCloud

# Rotations, not swaps, so that no scene is mirrored.
AXES_WITH_UP_LAST = {"x": [1, 2, 0], "y": [2, 0, 1], "z": [0, 1, 2]}
# Heights are resolved down to this share of a crop: 10 cm in a crop of 20 m.
_HEIGHT_UNIT = 1 / 200


@dataclass(frozen=True)
class Layout:
    """The settings that decide what a prepared scene holds."""

    features: list[str]
    heights: bool
    voxel_size: float | None
    crop_size: float
    up_axis: str


@dataclass(frozen=True)
class Scene:
    """The arrays are in memory, or mapped from the cache."""

    points: np.ndarray  # (V, 3) float64 in file units, up last: one point of each voxel
    features: np.ndarray  # (V, C) float32, not yet scaled
    plan: Plan
    voxel_of_point: np.ndarray  # (N,) for each point of the file; -1 where it has no position


def require_field(cloud: PointCloud, name: str) -> str:
    own = cloud.field_name(name)
    if own is None:
        raise UserError(f"it has no field {name!r}; it has: {', '.join(cloud.fields) or 'none'}")
    return own


def usable_points(
    cloud: PointCloud, voxel_size: float | None, up_axis: str
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """One finite point of each voxel, its row in the file, and each row's voxel (or -1)."""
    rows = np.flatnonzero(np.isfinite(cloud.points).all(axis=1))
    if len(rows) == 0:
        raise UserError("it has no points with finite coordinates")
    points = cloud.points if len(rows) == len(cloud.points) else cloud.points[rows]
    voxel_of_point = np.full(len(cloud.points), -1)
    if voxel_size is None:
        voxel_of_point[rows] = np.arange(len(rows))
    else:
        kept, voxel_of_point[rows] = thin(points, voxel_size)
        points, rows = points.take(kept, axis=0), rows[kept]
    if up_axis != "z":
        points = points[:, AXES_WITH_UP_LAST[up_axis]]
    return points, rows, voxel_of_point


def prepare_scene(cloud: PointCloud, layout: Layout) -> tuple[Scene, np.ndarray]:
    """The scene, and the row in the file of each of its points."""
    fields = [cloud.fields[require_field(cloud, name)] for name in layout.features]
    for name, values in zip(layout.features, fields, strict=True):
        if values.ndim != 1 or values.dtype.kind not in "biuf":
            raise UserError(f"its field {name!r} is not one number a point, as a feature must be")

    points, rows, voxel_of_point = usable_points(cloud, layout.voxel_size, layout.up_axis)
    plan, order = Plan.of(points, layout.crop_size)
    points, rows = points.take(order, axis=0), rows[order]
    # One entry more, so that -1 stays -1.
    place = np.full(len(order) + 1, -1, dtype=np.min_scalar_type(-len(order) - 1))
    place[order] = np.arange(len(order))
    voxel_of_point, rows = place[voxel_of_point], rows.astype(np.min_scalar_type(len(cloud)))
    del place, order  # A scan's memory peaks in what follows.

    features = np.empty((len(rows), len(fields) + HEIGHT_SCALES * layout.heights), np.float32)
    for channel, values in enumerate(fields):
        features[:, channel] = values[rows]
    if layout.heights:
        unit = layout.crop_size * _HEIGHT_UNIT
        ground_heights(points[:, 2], plan, unit, out=features[:, len(fields) :])
    return Scene(points, features, plan, voxel_of_point), rows


def fitting_crop_size(points: np.ndarray, num_points: int) -> float:
    """The side of a square that typically holds `num_points` of these, to two digits."""
    rank = min(num_points, len(points)) - 1
    reaches = [
        np.partition(abs(points[:, :2] - centre).max(axis=1), rank)[rank]
        for centre in points[np.linspace(0, len(points) - 1, 15).astype(int), :2]
    ]
    size = float(f"{2 * np.quantile(reaches, 0.25):.2g}")
    if size == 0:
        raise UserError("its points cover no area when seen from above; check data.up_axis")
    return size
