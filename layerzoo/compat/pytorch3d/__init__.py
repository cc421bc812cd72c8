"""Stands in for the point-cloud functions of `pytorch3d.ops` and `pytorch3d.loss`."""

from layerzoo.compat._missing import refuse_other_names
from layerzoo.compat.pytorch3d.loss import chamfer_distance
from layerzoo.compat.pytorch3d.ops import (
    ball_query,
    knn_gather,
    knn_points,
    sample_farthest_points,
)

__all__ = ["ball_query", "chamfer_distance", "knn_gather", "knn_points", "sample_farthest_points"]
__getattr__ = refuse_other_names("pytorch3d")
