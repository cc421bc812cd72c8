"""Decides whether a kernel may stand in for a child module, which is then never called."""

from typing import Any

from torch import nn
from torch.nn.modules import module as _module

BATCH_NORMS = (nn.BatchNorm1d, nn.SyncBatchNorm)
_NAMED = {"relu": (0.0, False), "leaky_relu": (0.01, False), "gelu": (0.0, True)}
_IDENTITY = 1.0, False


def is_stock(module: Any, *classes: type) -> bool:
    """Whether calling `module` would run the `forward` of one of `classes`, and nothing else.

    A parametrization changes the class, while pruning and the older weight and spectral norms
    register hooks. torch has no public way to ask for those.
    """
    return type(module) in classes and not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
    )


def kernel_activation(activation: Any) -> tuple[float, bool] | None:
    """The slope below 0 and whether it is GELU; None if no kernel computes `activation`."""
    if activation is None:
        return _IDENTITY
    if isinstance(activation, str):
        return _NAMED.get(activation)
    if not is_stock(activation, nn.ReLU, nn.LeakyReLU, nn.GELU, nn.Identity):
        return None
    kind = type(activation)
    if kind is nn.LeakyReLU:
        return (float(activation.negative_slope), False) if activation.negative_slope >= 0 else None
    if kind is nn.GELU:
        return _NAMED["gelu"] if activation.approximate == "none" else None
    return _NAMED["relu"] if kind is nn.ReLU else _IDENTITY
