"""Generated shapes: a data set that needs no download."""

from collections.abc import Callable

import numpy as np

from layerzoo.data.sets import CloudSet, Splits, data_source
from layerzoo.errors import UserError

Random = np.random.Generator


@data_source
def load_shapes(
    num_points: int = 128, train_size: int = 1280, test_size: int = 500, noise: float = 0.01
) -> Splits:
    """Ten kinds of surface, each cloud stretched, turned in any direction and made noisy."""
    if min(train_size, test_size) < 1:
        raise UserError("data.train_size and data.test_size must be at least 1.")
    return Splits(
        train=_generate(train_size, num_points, noise, np.random.default_rng(0)),
        test=_generate(test_size, num_points, noise, np.random.default_rng(1)),
        class_names=list(_SURFACES),
        preprocessing={"normalize": "unit_sphere"},
    )


def _generate(count: int, num_points: int, noise: float, rng: Random) -> CloudSet:
    labels = np.arange(count) % len(_SURFACES)
    points = np.empty((count, num_points, 3))
    for label, surface in enumerate(_SURFACES.values()):
        rows = labels == label
        points[rows] = surface(rng, rows.sum() * num_points).reshape(-1, num_points, 3)
    points *= rng.uniform(0.85, 1.15, (count, 1, 3))
    basis, triangle = np.linalg.qr(rng.normal(size=(count, 3, 3)))
    points = points @ (basis * np.sign(np.diagonal(triangle, axis1=1, axis2=2))[:, None])
    points += rng.normal(0, noise, points.shape)
    points -= points.mean(axis=1, keepdims=True)
    points /= np.linalg.norm(points, axis=2).max(axis=1).clip(1e-12)[:, None, None]
    return CloudSet(points, labels)


def _revolve(rng: Random, radius: np.ndarray, height: np.ndarray) -> np.ndarray:
    angle = rng.uniform(0, 2 * np.pi, len(height))
    return np.stack([radius * np.cos(angle), radius * np.sin(angle), height], axis=1)


def _roll_axes(rng: Random, points: np.ndarray) -> np.ndarray:
    axes = (np.arange(3) + rng.integers(3, size=(len(points), 1))) % 3
    return np.take_along_axis(points, axes, axis=1)


def _sphere(rng: Random, n: int) -> np.ndarray:
    height = rng.uniform(-1, 1, n)
    return _revolve(rng, np.sqrt(1 - height**2), height)


def _box(rng: Random, n: int) -> np.ndarray:
    face = np.column_stack([rng.uniform(-1, 1, (n, 2)), rng.choice([-1.0, 1.0], n)])
    return _roll_axes(rng, face)


def _cylinder(rng: Random, n: int) -> np.ndarray:
    height = rng.uniform(-1.25, 1.25, n)  # what sticks out beyond 1 becomes the caps
    radius = np.where(abs(height) > 1, np.sqrt(rng.random(n)), 1)
    return _revolve(rng, radius / 2, height.clip(-1, 1))


def _cone(rng: Random, n: int) -> np.ndarray:
    radius = np.sqrt(rng.random(n))
    return _revolve(rng, 0.7 * radius, np.where(rng.random(n) < 0.25, -1, 1 - 2 * radius))


def _torus(rng: Random, n: int) -> np.ndarray:
    angle = rng.uniform(0, 2 * np.pi, n)
    return _revolve(rng, 1 + 0.3 * np.cos(angle), 0.3 * np.sin(angle))


def _tetrahedron(rng: Random, n: int) -> np.ndarray:
    corners = np.array([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]])
    faces = corners[(np.arange(3) + rng.integers(4, size=(n, 1))) % 4]
    return np.einsum("nc,ncd->nd", rng.dirichlet(np.ones(3), n), faces)


def _helix(rng: Random, n: int) -> np.ndarray:
    height = rng.uniform(-1, 1, n)
    angle = 2.5 * np.pi * height
    centre = np.stack([0.6 * np.cos(angle), 0.6 * np.sin(angle), height], axis=1)
    return centre + 0.06 * _sphere(rng, n)


def _cross(rng: Random, n: int) -> np.ndarray:
    return _roll_axes(rng, _revolve(rng, np.full(n, 0.12), rng.uniform(-1, 1, n)))


def _saddle(rng: Random, n: int) -> np.ndarray:
    x, y, _ = _revolve(rng, np.sqrt(rng.random(n)), np.zeros(n)).T
    return np.stack([x, y, 0.5 * (x**2 - y**2)], axis=1)


def _dumbbell(rng: Random, n: int) -> np.ndarray:
    weights = 0.35 * _sphere(rng, n) + np.outer(rng.choice([-0.7, 0.7], n), [0, 0, 1])
    bar = _revolve(rng, np.full(n, 0.08), rng.uniform(-0.35, 0.35, n))
    return np.where(rng.random((n, 1)) < 0.12, bar, weights)


_SURFACES: dict[str, Callable[[Random, int], np.ndarray]] = {
    "sphere": _sphere,
    "box": _box,
    "cylinder": _cylinder,
    "cone": _cone,
    "torus": _torus,
    "tetrahedron": _tetrahedron,
    "helix": _helix,
    "cross": _cross,
    "saddle": _saddle,
    "dumbbell": _dumbbell,
}
