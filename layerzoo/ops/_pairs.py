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
from layerzoo.ops._packed import check_offsets, is_packed, refuse_lengths, refuse_offsets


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
    return _widened(x, y)


def _checked_packed_pair(
    x: Tensor, y: Tensor, x_offsets: Tensor | None, y_offsets: Tensor | None, reduction: str
) -> tuple[Tensor, Tensor]:
    """Likewise, for packed batches. With no offsets, it returns padded batches of one cloud."""
    check_floats("x", x, "P", "D")
    if x.shape[1] == 0:
        raise ValueError(f"x must have at least one coordinate, got shape {tuple(x.shape)}")
    check_floats("y", y, "Q", x.shape[1])
    check_choice("reduction", reduction, REDUCTIONS)
    if x_offsets is not None and y_offsets is not None:
        check_offsets("x_offsets", x_offsets)
        check_offsets("y_offsets", y_offsets, x_offsets)
    elif x_offsets is None and y_offsets is None:
        x, y = x.unsqueeze(0), y.unsqueeze(0)
    else:
        raise ValueError("x_offsets and y_offsets go together, got only one of them")
    check_same_device(x=x, y=y, x_offsets=x_offsets, y_offsets=y_offsets)
    return _widened(x, y)


def checked_batches(
    x: Tensor,
    y: Tensor,
    x_lengths: Tensor | None,
    y_lengths: Tensor | None,
    x_offsets: Tensor | None,
    y_offsets: Tensor | None,
    reduction: str,
) -> tuple[Tensor, Tensor]:
    """For either kind of batch. What it returns is packed only if there are offsets."""
    if is_packed(x):
        refuse_lengths(x_lengths=x_lengths, y_lengths=y_lengths)
        return _checked_packed_pair(x, y, x_offsets, y_offsets, reduction)
    if x_offsets is not None or y_offsets is not None:
        refuse_offsets(x_offsets=x_offsets, y_offsets=y_offsets)
    return checked_pair(x, y, x_lengths, y_lengths, reduction)


def _widened(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    dtype = wide_type(x.dtype if x.dtype.itemsize > y.dtype.itemsize else y.dtype)
    return (x if x.dtype == dtype else x.to(dtype)), (y if y.dtype == dtype else y.to(dtype))
