"""A tile of a scan, ready for cutting into crops: thinned, sorted by place, with its features."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from layerzoo.data.scenes.grid import Plan
from layerzoo.errors import UserError

# Rotations, not swaps, so that no scene is mirrored.
AXES_WITH_UP_LAST = {"x": [1, 2, 0], "y": [2, 0, 1], "z": [0, 1, 2]}
# A checkpoint gets the steps of the version that it was trained with. Version 1 takes a roof that
# is wider than one and a half crops for ground, and shuffles the points of a square its own way.
LATEST_VERSION = 2


@dataclass(frozen=True)
class Layout:
    """The settings that decide what a prepared scene holds."""

    features: list[str]
    heights: bool
    voxel_size: float | None
    crop_size: float
    up_axis: str
    version: int = LATEST_VERSION
    height_steps: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Scene:
    """A tile with its margin. The tensors are on a device, or mapped from the cache."""

    points: Tensor  # (V, 3) float64 in file units, up last: one point of each voxel
    features: Tensor  # (V, C) float32, not yet scaled
    plan: Plan
    voxel_of_record: Tensor  # for each record inside the margin, as `Scan` keeps them
    whole: bool  # whether the scan has no other tile

    def to(self, device: torch.device) -> "Scene":
        return replace(
            self,
            points=self.points.to(device),
            features=self.features.to(device),
            plan=self.plan.to(device),
            voxel_of_record=self.voxel_of_record.to(device),
        )


def fitting_crop_size(points: np.ndarray, num_points: int) -> float:
    """The side of a square that typically holds `num_points` of these, to two digits."""
    rank, reaches = min(num_points, len(points)) - 1, []
    for centre in points[np.linspace(0, len(points) - 1, 15).astype(int), :2]:
        reach = np.partition(abs(points[:, :2] - centre).max(axis=1), rank)[rank]
        reaches += [reach] if reach else []
    if not reaches:
        raise UserError(
            "its points lie in one place when seen from above; check data.up_axis, or remove "
            "the duplicates"
        )
    return float(f"{2 * np.quantile(reaches, 0.25):.2g}")
