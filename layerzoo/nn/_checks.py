"""Checks shared by the modules that take points and their features."""

from typing import Any

from torch import Tensor, nn

from layerzoo.nn._shared_mlp import compute_dtype
from layerzoo.ops._checks import (
    FLOAT_TYPES,
    INDEX_TYPES,
    check_floats,
    check_indices,
    check_same_device,
)
from layerzoo.ops._packed import check_offsets, is_packed, refuse_lengths, refuse_offsets


def first_weight(module: Any) -> Tensor | None:
    """Of the linear map that `module` starts with; None unless that is a plain one.

    Reading a parametrized weight would compute it, and step a spectral norm's iteration.
    """
    while module is not None and type(module) is not nn.Linear:
        if isinstance(module, nn.Linear):
            return None
        module = next(iter(module._modules.values()), None)
    return None if module is None else module._parameters.get("weight")


def check_like_weight(name: str, tensor: Tensor, weight: Tensor | None) -> None:
    """A linear map promotes no types, though autocast may bring both to one."""
    if weight is None:
        return
    if tensor.device != weight.device:
        raise ValueError(f"{name} must be on {weight.device} like the weights, got {tensor.device}")
    if tensor.dtype != weight.dtype and compute_dtype(tensor) != compute_dtype(weight):
        raise TypeError(
            f"{name} must be {weight.dtype} like the weights, got {tensor.dtype}; "
            "cast one or the other with .to()"
        )


def check_points(
    points: Tensor, lengths: Tensor | None = None, offsets: Tensor | None = None
) -> None:
    """For modules that pool over a cloud, which can be empty only by its length or offsets."""
    if is_packed(points):
        check_floats("points", points, "P", 3)
        refuse_lengths(lengths=lengths)
    else:
        check_floats("points", points, "B", "N", 3)
        if offsets is not None:
            refuse_offsets(offsets=offsets)
    if offsets is not None:
        check_offsets("offsets", offsets)
        check_same_device(points=points, offsets=offsets)
    elif points.shape[-2] == 0:
        raise ValueError(f"points must hold at least one point, got {tuple(points.shape)}")


def check_same_layout(
    points: Tensor, coarse_points: Tensor, offsets: Tensor | None, coarse_offsets: Tensor | None
) -> None:
    if is_packed(points):
        check_floats("points", points, "P", 3)
        check_floats("coarse_points", coarse_points, "Q", 3)
    else:
        check_floats("points", points, "B", "N", 3)
        check_floats("coarse_points", coarse_points, points.shape[0], "M", 3)
    if (offsets is None) != (coarse_offsets is None):
        raise ValueError("offsets and coarse_offsets go together, got only one of them")


def check_features(name: str, features: Tensor | None, points: Tensor, channels: int) -> None:
    """Features of width 0 may be left out."""
    if features is None:
        if channels > 0:
            raise ValueError(f"{name} must have shape {(*points.shape[:-1], channels)}, got None")
    elif not _fits(features, FLOAT_TYPES, points) or features.shape[-1] != channels:
        check_floats(name, features, *points.shape[:-1], channels)
        check_same_device(points=points, **{name: features})


def check_local_inputs(
    points: Tensor, features: Tensor, index: Tensor, channels: int, weight: Tensor | None
) -> None:
    check_floats("points", points, *(("P", 3) if is_packed(points) else ("B", "N", 3)))
    check_features("features", features, points, channels)
    if not _fits(index, INDEX_TYPES, points):
        check_indices("index", index, *points.shape[:-1], "k")
        check_same_device(points=points, index=index)
    check_like_weight("features", features, weight)


def _fits(tensor: Tensor, dtypes: tuple[Any, ...], points: Tensor) -> bool:
    """Whether it has a row for each point. The checks that can say why not take longer."""
    return (
        isinstance(tensor, Tensor)
        and tensor.dtype in dtypes
        and tensor.dim() == points.dim()
        and tensor.shape[:-1] == points.shape[:-1]
        and tensor.device == points.device
    )
