"""Conversions that behave the same on every device."""

from collections.abc import Mapping
from typing import Any

import numpy
import torch
from torch import Tensor

_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)


def to_numpy(value: Any, *, copy: bool = True) -> Any:
    """Converts every tensor in `value`, through lists, tuples and dicts, to a NumPy array.

    Tensors may be on any device and may require grad; bfloat16 becomes float32. CuPy arrays are
    converted too, and other values pass through.

    Args:
        copy: True gives arrays that share memory with nothing. False gives arrays that share it
            with their tensors, and raises a ValueError where that can't be done.
    """
    if isinstance(value, Tensor):
        return _copy_tensor(value.detach()) if copy else _share_tensor(value.detach())
    if isinstance(value, numpy.ndarray):
        return value.copy() if copy else value
    if hasattr(value, "__cuda_array_interface__"):
        return to_numpy(torch.from_dlpack(value.copy()), copy=copy)
    if isinstance(value, Mapping):
        return {key: to_numpy(item, copy=copy) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        items = [to_numpy(item, copy=copy) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def to_leaf(
    tensor: Tensor, device: torch.device | str | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """A copy of `tensor` that is a leaf and requires grad, so that backward fills its `.grad`."""
    if not isinstance(tensor, Tensor):
        raise TypeError(
            f"tensor must be a tensor, got {type(tensor).__name__}; use torch.as_tensor first"
        )
    if isinstance(device, torch.dtype):
        raise TypeError(f"device must be a device, got {device}; pass dtype={device}")
    dtype = tensor.dtype if dtype is None else dtype
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch dtype such as torch.float32, got {dtype!r}")
    if not (dtype.is_floating_point or dtype.is_complex):
        raise TypeError(
            f"a {dtype} tensor can't have a gradient; pass a floating dtype, "
            "as in to_leaf(tensor, dtype=torch.float32)"
        )
    return tensor.detach().to(device=device, dtype=dtype, copy=True).requires_grad_()


def _numpy_lacks(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype not in _NUMPY_FLOATS


def _copy_tensor(tensor: Tensor) -> numpy.ndarray:
    dtype = torch.float32 if _numpy_lacks(tensor.dtype) else tensor.dtype
    return tensor.to_dense().to("cpu", dtype, copy=True).resolve_conj().resolve_neg().numpy()


def _share_tensor(tensor: Tensor) -> numpy.ndarray:
    if not tensor.is_cpu:
        obstacle = f"is on {tensor.device}"
    elif _numpy_lacks(tensor.dtype):
        obstacle = f"is {tensor.dtype}"
    elif tensor.layout != torch.strided:
        obstacle = "is sparse"
    elif tensor.is_conj() or tensor.is_neg():
        obstacle = "is a conjugate view"
    else:
        return tensor.numpy()
    raise ValueError(f"NumPy can't share the memory of a tensor that {obstacle}; use copy=True")
