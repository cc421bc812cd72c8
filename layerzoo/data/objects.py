"""From the cloud or mesh of one object to a classifier's input, in training and prediction."""

import numpy as np

from layerzoo.errors import UserError
from layerzoo.io import PointCloud


def sample_object(cloud: PointCloud, num_points: int) -> np.ndarray:
    """Returns float32 (num_points, 3), centred on its mean and scaled to the unit sphere.

    A mesh is sampled by area. A cloud gives a random subset of its finite points, or all of them
    and then repeats. The same cloud always gives the same sample.
    """
    rng = np.random.default_rng(0)
    finite = np.isfinite(cloud.points).all(axis=1)
    if not finite.any():
        raise UserError("it has no point with finite coordinates")
    points = None
    if cloud.faces is not None:
        faces = cloud.faces[finite[cloud.faces].all(axis=1)]
        points = _sample_surface(cloud.points[faces], num_points, rng)
    if points is None:
        rows = np.flatnonzero(finite)
        chosen = rng.choice(rows, min(num_points, len(rows)), replace=False)
        points = cloud.points[np.resize(chosen, num_points)]
    # In two steps, or far from the origin the mean's rounding error would be scaled up.
    points = points - points[0]
    points -= points.mean(axis=0)
    radius = np.linalg.norm(points, axis=1).max()
    return (points / (radius or 1.0)).astype(np.float32)


def _sample_surface(corners: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray | None:
    """Samples (F, 3, 3) triangles uniformly. Returns None if they have no area."""
    edges = corners[:, 1:] - corners[:, :1]
    areas = np.linalg.norm(np.cross(edges[:, 0], edges[:, 1]), axis=1)
    if not areas.sum() > 0:
        return None
    chosen = rng.choice(len(areas), count, p=areas / areas.sum())
    weights = rng.random((count, 2))
    # Folds the far half of the parallelogram back onto the triangle.
    weights = np.where(weights.sum(axis=1, keepdims=True) > 1, 1 - weights, weights)
    return corners[chosen, 0] + np.einsum("ne,ned->nd", weights, edges[chosen])
