"""Builds the modules that the `norm=` and `activation=` arguments name."""

import copy
from collections.abc import Callable

from torch import Tensor, nn

Activation = str | Callable[[Tensor], Tensor] | None
Norm = str | Callable[[int], nn.Module] | None

_ACTIVATIONS = {name.lower(): getattr(nn, name) for name in nn.modules.activation.__all__}
for _needs_arguments in ("multiheadattention", "threshold"):
    del _ACTIVATIONS[_needs_arguments]
_ACTIVATIONS |= {"swish": nn.SiLU, "identity": nn.Identity, "none": nn.Identity}
_NORMS = {"batch": nn.BatchNorm1d, "layer": nn.LayerNorm, "rms": nn.RMSNorm, "none": nn.Identity}


class _Function(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)

    def extra_repr(self) -> str:
        return getattr(self.function, "__name__", "")


def build_activation(activation: Activation, negative_slope: float = 0.01) -> nn.Module:
    """From a name in `torch.nn`, a class, a module (which is copied), a function, or None."""
    if activation is None:
        return nn.Identity()
    if isinstance(activation, str):
        if (found := _ACTIVATIONS.get(_plain(activation))) is None:
            raise ValueError(
                "activation must name one of torch.nn's, such as 'relu', 'leaky_relu' or 'gelu', "
                f"got {activation!r}"
            )
        return nn.LeakyReLU(negative_slope) if found is nn.LeakyReLU else found()
    if isinstance(activation, type) and issubclass(activation, nn.Module):
        return activation()
    if isinstance(activation, nn.Module):
        return copy.deepcopy(activation)
    if isinstance(activation, type) or not callable(activation):
        raise TypeError(
            f"activation must be a name, a module, a function or None, got {activation!r}"
        )
    return _Function(activation)


def build_norm(norm: Norm, channels: int) -> nn.Module:
    """From a name, a function of the width such as a class, or None. It is called on (rows, C)."""
    if norm is None:
        return nn.Identity()
    if isinstance(norm, str):
        if (found := _NORMS.get(_plain(norm).removesuffix("norm"))) is None:
            raise ValueError(
                f"norm must be 'batch_norm', 'layer_norm', 'rms_norm' or None, got {norm!r}"
            )
        return found(channels)
    if isinstance(norm, nn.Module) or not callable(norm):
        came = "a built module" if isinstance(norm, nn.Module) else repr(norm)
        raise TypeError(f"norm must be a name, None, or a class that takes the width, got {came}")
    return norm(channels)


def _plain(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "").replace(" ", "")
