"""The child modules that a kernel stands in for, as the tensors and numbers that it needs."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from layerzoo.nn._fusing import BATCH_NORMS, is_stock, kernel_activation


class Unit(NamedTuple):
    """A linear map, then perhaps BatchNorm with a leaky ReLU, then perhaps dropout."""

    weight: Tensor
    bias: Tensor | None = None
    norm: Any = None
    slope: float = 1.0
    dropout: float = 0.0


def weight_and_bias(module: Any) -> tuple[Any, Any]:
    """Without the slow `Module.__getattr__`, unless a wrapper has made them plain attributes."""
    held = module._parameters
    if "weight" in held and "bias" in held:
        return held["weight"], held["bias"]
    return module.weight, module.bias


def slope_of(activation: Any) -> float | None:
    """None unless it is a leaky ReLU. Those never decrease, so a max can move ahead of them."""
    fused = kernel_activation(activation)
    return None if fused is None or fused[1] else fused[0]


def unit_of(linear: Any, norm: Any, activation: Any) -> Unit | None:
    """None if the modules have to be called, or the linear map has a bias."""
    slope = slope_of(activation)
    if slope is None or not (is_stock(linear, nn.Linear) and is_stock(norm, *BATCH_NORMS)):
        return None
    weight, bias = weight_and_bias(linear)
    return Unit(weight, None, norm, slope) if bias is None else None
