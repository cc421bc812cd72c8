"""What the reference ops share."""

import torch
from torch import Tensor


def widen(tensor: Tensor) -> Tensor:
    """Sums, distances and losses are computed in at least float32."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def check_range(
    name: str, values: Tensor, lowest: int, highest: int, error: type[Exception] = IndexError
) -> None:
    """Raises `error`; on CUDA it is a device-side assertion, which needs no synchronisation."""
    if torch._C._are_functorch_transforms_active():
        return  # Only a gradient's formula runs there, on values that its op has checked.
    outside = (values < lowest) | (values > highest)
    if values.is_cuda or torch.compiler.is_compiling():
        torch._assert_async(~outside.any(), f"{name} is out of range")
    elif outside.any():
        first = values[outside][0].item()
        raise error(f"{name} must be between {lowest} and {highest}, got {first}")
