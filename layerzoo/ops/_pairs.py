"""What the losses between two batches of clouds share."""

from torch import Tensor

from layerzoo.ops._checks import (
    REDUCTIONS,
    check_choice,
    check_floats,
    check_lengths,
    check_same_device,
    wide_type,
)


def checked_pair(
    x: Tensor, y: Tensor, x_lengths: Tensor | None, y_lengths: Tensor | None, reduction: str
) -> tuple[Tensor, Tensor]:
    """Returns both clouds in the type that the loss is computed in."""
    check_floats("x", x, "B", "N", "D")
    clouds, _, dimensions = x.shape
    if dimensions == 0:
        raise ValueError(f"x must have at least one coordinate, got shape {tuple(x.shape)}")
    check_floats("y", y, clouds, "M", dimensions)
    check_lengths("x_lengths", x_lengths, x)
    check_lengths("y_lengths", y_lengths, y)
    check_same_device(x=x, y=y, x_lengths=x_lengths, y_lengths=y_lengths)
    check_choice("reduction", reduction, REDUCTIONS)
    dtype = wide_type(x.dtype if x.dtype.itemsize > y.dtype.itemsize else y.dtype)
    return (x if x.dtype == dtype else x.to(dtype)), (y if y.dtype == dtype else y.to(dtype))
