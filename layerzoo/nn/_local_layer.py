"""Checks shared by the layers that take points and their features."""

from torch import Tensor

from layerzoo.ops._checks import check_floats, check_indices, check_same_device


def check_features(name: str, features: Tensor | None, points: Tensor, channels: int) -> None:
    """Features of width 0 may be left out."""
    if features is None and channels > 0:
        expected = (*points.shape[:2], channels)
        raise ValueError(f"{name} must have shape {expected}, got None")
    if features is not None:
        check_floats(name, features, *points.shape[:2], channels)
        check_same_device(points=points, **{name: features})


def check_local_inputs(points: Tensor, features: Tensor, index: Tensor, channels: int) -> None:
    check_floats("points", points, "B", "N", 3)
    check_features("features", features, points, channels)
    check_indices("index", index, *points.shape[:2], "k")
    check_same_device(points=points, index=index)
