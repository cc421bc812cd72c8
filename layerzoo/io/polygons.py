"""Turns a mesh's polygons into triangles."""

from collections.abc import Sequence

import numpy as np


def triangulate(polygons: np.ndarray | Sequence[Sequence[float]]) -> np.ndarray | None:
    """Fans each polygon out from its first corner. Returns (F, 3), or None if there is no face."""
    if isinstance(polygons, np.ndarray) and polygons.ndim == 2:
        fan = [(0, i, i + 1) for i in range(1, polygons.shape[1] - 1)]
        triangles = polygons[:, np.array(fan, dtype=np.int64)].reshape(-1, 3)
    else:
        triangles = np.array(
            [(p[0], p[i], p[i + 1]) for p in polygons for i in range(1, len(p) - 1)]
        )
    return triangles if len(triangles) else None
