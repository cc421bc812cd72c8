"""The four kinds of cloud that ops are timed on: generated, or read from an .npz file."""

import functools
import math
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


def _objects() -> Tensor:
    """Ellipsoids inside the unit ball."""
    return F.normalize(torch.randn(32, 1024, 3), dim=2) * (0.3 + 0.7 * torch.rand(32, 1, 3))


def _terrain(clouds: int, points: int, side: float) -> Tensor:
    """Rolling ground, with a third of the points in vegetation above it."""
    ground = (torch.rand(clouds, points, 2) - 0.5) * side
    height = (ground * (12 / side)).sin().sum(2, keepdim=True) * side / 50
    canopy = torch.rand_like(height) * side / 5 * (torch.rand_like(height) < 1 / 3)
    return torch.cat([ground, height + canopy], dim=2)


def _sweep() -> Tensor:
    """64 beams of a car's LiDAR, hitting the road or a wall: dense nearby and sparse far off."""
    step = torch.arange(123_389)
    azimuth = step % 1928 * (2 * math.pi / 1928)
    elevation = torch.deg2rad(2 - step // 1928 * (26 / 64))
    to_road = 1.7 / (-elevation).sin().clamp(min=1e-3)
    to_wall = 30 + 22 * (5 * azimuth).sin()
    reach = torch.minimum(to_road, to_wall) + 0.02 * torch.randn(len(step))
    direction = [elevation.cos() * azimuth.cos(), elevation.cos() * azimuth.sin(), elevation.sin()]
    return (reach[:, None] * torch.stack(direction, dim=1))[None]


_GENERATORS = {
    "objects": _objects,
    "tiles": lambda: _terrain(6, 24_000, 50),
    "sweep": _sweep,
    "scan": lambda: _terrain(1, 518_862, 25),
}


@functools.cache
def load_clouds(name: str, file: Path | None) -> Tensor:
    if file is None:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return _GENERATORS[name]()
    with np.load(file) as arrays:
        if name not in arrays or arrays[name].ndim != 3:
            raise SystemExit(f"{file} must hold (B, N, 3) arrays named {', '.join(_GENERATORS)}")
        return torch.from_numpy(arrays[name]).float()
