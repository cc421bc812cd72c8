"""Checks shared by the modules that take points and their features."""

from torch import Tensor

from layerzoo.nn._shared_mlp import compute_dtype
from layerzoo.ops._checks import check_floats, check_indices, check_same_device


def check_like_weight(name: str, tensor: Tensor, weight: Tensor) -> None:
    """A linear map promotes no types, though autocast may bring both to one."""
    if tensor.device != weight.device:
        raise ValueError(f"{name} must be on {weight.device} like the weights, got {tensor.device}")
    if tensor.dtype != weight.dtype and compute_dtype(tensor) != compute_dtype(weight):
        raise TypeError(
            f"{name} must be {weight.dtype} like the weights, got {tensor.dtype}; "
            "cast one or the other with .to()"
        )


def check_points(points: Tensor) -> None:
    """For modules that pool over a cloud, which can't be empty."""
    check_floats("points", points, "B", "N", 3)
    if points.shape[1] == 0:
        raise ValueError(f"points must hold at least one point, got {tuple(points.shape)}")


def check_features(name: str, features: Tensor | None, points: Tensor, channels: int) -> None:
    """Features of width 0 may be left out."""
    if features is None and channels > 0:
        expected = (*points.shape[:2], channels)
        raise ValueError(f"{name} must have shape {expected}, got None")
    if features is not None:
        check_floats(name, features, *points.shape[:2], channels)
        check_same_device(points=points, **{name: features})


def check_local_inputs(
    points: Tensor, features: Tensor, index: Tensor, channels: int, weight: Tensor
) -> None:
    check_floats("points", points, "B", "N", 3)
    check_floats("features", features, *points.shape[:2], channels)
    check_indices("index", index, *points.shape[:2], "k")
    check_same_device(points=points, features=features, index=index)
    check_like_weight("features", features, weight)
