"""Argument checks whose errors name the argument, what was expected and what came."""

import math
import numbers
import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INDEX_TYPES = (torch.int64, torch.int32)
REDUCTIONS = ("mean", "sum", "none")
ANY_SIGN = -(2**63)  # as the `lowest` of `as_count`


def check_floats(name: str, tensor: Tensor, *shape: int | str) -> None:
    """`shape` has a number for each fixed size and a letter for each free one; none skips it."""
    if not isinstance(tensor, Tensor) or tensor.dtype not in FLOAT_TYPES:
        raise _type_error(name, tensor, "float16, bfloat16, float32 or float64")
    if shape:
        check_shape(name, tensor, *shape)


def check_indices(name: str, tensor: Tensor, *shape: int | str) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype not in INDEX_TYPES:
        raise _type_error(name, tensor, "int32 or int64")
    if shape:
        check_shape(name, tensor, *shape)


def check_tensor(name: str, tensor: Tensor, *shape: int | str) -> None:
    """For a tensor of any dtype."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    check_shape(name, tensor, *shape)


def check_shape(name: str, tensor: Tensor, *shape: int | str) -> None:
    sizes = tensor.shape
    if len(sizes) == len(shape):
        for axis, wanted in enumerate(shape):
            if not isinstance(wanted, str) and sizes[axis] != wanted:
                break
        else:
            return
    expected = ", ".join(map(str, shape)) + ("," if len(shape) == 1 else "")
    raise ValueError(f"{name} must have shape ({expected}), got {tuple(sizes)}")


def check_lengths(name: str, lengths: Tensor | None, points: Tensor) -> None:
    if lengths is not None:
        check_indices(name, lengths, points.shape[0])


def check_same_device(**tensors: Tensor | None) -> None:
    first_name, device = "", None
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        if device is None:
            first_name, device = name, tensor.device
        elif tensor.device != device:
            raise ValueError(f"{name} must be on {device} like {first_name}, got {tensor.device}")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def as_count(name: str, value: int | Tensor, lowest: int = 0) -> int:
    """Takes Python's, NumPy's and torch.compile's integers."""
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt)):
        value = _as_index(name, value)
    if value < lowest:
        raise ValueError(f"{name} must be at least {lowest}, got {value}")
    return value


def as_list(name: str, values: Sequence[Any]) -> list[Any]:
    if isinstance(values, str) or not hasattr(values, "__iter__"):
        raise TypeError(f"{name} must be a list, got {values!r}")
    if not (entries := list(values)):
        raise ValueError(f"{name} must hold at least one entry, got none")
    return entries


def as_counts(name: str, values: Sequence[int]) -> list[int]:
    """One or more positive integers, such as widths."""
    return [as_count(f"each of {name}", value, 1) for value in as_list(name, values)]


def as_number(
    name: str, value: float, lowest: float = -math.inf, highest: float = math.inf
) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not -math.inf < value < math.inf:
        raise ValueError(f"{name} must be finite, got {value}")
    if not lowest <= value <= highest:
        bounds = f"at least {lowest}" if highest == math.inf else f"between {lowest} and {highest}"
        raise ValueError(f"{name} must be {bounds}, got {value}")
    return float(value)


def as_positive(name: str, value: float) -> float:
    if not (number := as_number(name, value)) > 0:
        raise ValueError(f"{name} must be above 0, got {value}")
    return number


def as_radius(radius: float) -> float:
    """Unlike `as_number`, it takes inf, and a tensor of one element."""
    if not isinstance(radius, float):
        is_single = math.prod(getattr(radius, "shape", ())) == 1
        if isinstance(radius, bool) or not (is_single and hasattr(radius, "__float__")):
            raise TypeError(f"radius must be a number, got {type(radius).__name__}")
        radius = float(radius)
    if not radius >= 0:
        raise ValueError(f"radius must be at least 0, got {radius}")
    return radius


def wide_type(dtype: torch.dtype) -> torch.dtype:
    """The type that sums, distances and losses of `dtype` are computed in."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def promote(*tensors: Tensor) -> list[Tensor]:
    """Casts floats of mixed types to the narrowest type that holds them all."""
    dtype = tensors[0].dtype
    for tensor in tensors:
        if tensor.dtype != dtype:
            dtype = torch.promote_types(dtype, tensor.dtype)
    return [tensor if tensor.dtype == dtype else tensor.to(dtype) for tensor in tensors]


def _as_index(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
    try:
        return operator.index(value)
    except TypeError:  # an array of floats, or of several elements
        raise TypeError(f"{name} must be an integer, got {value!r}") from None


def _type_error(name: str, value: object, expected: str) -> TypeError:
    came = value.dtype if isinstance(value, Tensor) else type(value).__name__
    return TypeError(f"{name} must be a tensor of {expected}, got {came}")
