"""Linear map, norm and activation on channel-last rows, and chains of them."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from layerzoo.nn import _eager, _fused_norm
from layerzoo.nn._choices import Activation, Norm, build_activation, build_norm
from layerzoo.nn._fusing import BATCH_NORMS, is_stock
from layerzoo.nn._units import Unit, slope_of, unit_of, weight_and_bias
from layerzoo.nn.batch_norm_act import normalize
from layerzoo.ops._checks import as_counts

_ROWS, _MAX, _MAX_AND_MEAN = range(3)  # as in csrc/eager_layers/mlp.h


class LinearNorm(nn.Module):
    """A linear map without bias, a norm over all leading dimensions, then an activation."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        activation: Activation = "relu",
        norm: Norm = "batch_norm",
    ) -> None:
        super().__init__()
        self.linear = nn.Linear(in_channels, out_channels, bias=False)
        self.norm = build_norm(norm, out_channels)
        self.activation = build_activation(activation)

    def forward(self, x: Tensor, counted: Tensor | None = None) -> Tensor:
        """Rows where `counted` is False stay out of the batch's statistics."""
        children = self._modules
        unit = unit_of(children["linear"], children["norm"], children["activation"])
        if unit is None or counted is not None:
            return normalize(self.linear(x), self.norm, self.activation, None, counted)
        return _run(x, [unit], _ROWS)


class Mlp(nn.Sequential):
    """A `Sequential` that runs as one call while it holds only what `units_of` knows."""

    def forward(self, input: Tensor) -> Tensor:
        # In training, a single row is for BatchNorm itself to refuse.
        if _eager.is_available(input) and (input.numel() > input.shape[-1] or not self.training):
            units = units_of(self, on_rows=input.dim() == 2)
            if units:
                return _run(input, units, _ROWS)
        return super().forward(input)


def fused_unit(module: Any) -> Unit | None:
    """Of a `LinearNorm` that needn't be called."""
    if not is_stock(module, LinearNorm):
        return None
    children = module._modules
    return unit_of(children["linear"], children["norm"], children["activation"])


def units_of(modules: Any, on_rows: bool = False) -> list[Unit] | None:
    """Reads `LinearNorm`, and linear maps with what may follow them. None if there is more.

    A bare BatchNorm takes dim 1 for the channels, so it counts only `on_rows` of two dimensions.
    """
    units: list[Unit] = []
    previous = None
    for module in modules:
        kind = type(module)
        if kind is LinearNorm:
            if (unit := fused_unit(module)) is None:
                return None
            units.append(unit)
        elif not is_stock(module, kind):
            return None
        elif kind is nn.Linear:
            units.append(Unit(*weight_and_bias(module)))
        elif kind in BATCH_NORMS and previous is nn.Linear and on_rows:
            units[-1] = Unit(*units[-1][:2], module)
        elif kind is nn.Dropout and previous not in (None, nn.Dropout) and module.p < 1:
            units[-1] = Unit(*units[-1][:4], module.p if module.training else 0.0)
        elif previous in BATCH_NORMS and (slope := slope_of(module)) is not None:
            units[-1] = Unit(*units[-1][:3], slope)
        else:
            return None
        previous = kind
    return units


def max_pool(layer: Any, x: Tensor, with_mean: bool = False) -> Tensor:
    """The max of `layer(x)` over dim -2, and after it the mean. Fused for a `LinearNorm`."""
    if (unit := fused_unit(layer)) is not None:
        return _run(x, [unit], _MAX_AND_MEAN if with_mean else _MAX)
    rows = layer(x)
    largest = rows.max(dim=-2).values
    return torch.cat([largest, rows.mean(dim=-2)], dim=-1) if with_mean else largest


def call_linear(linear: Any, x: Tensor) -> Tensor:
    """`linear(x)`, with less of the host's time under autocast."""
    if is_stock(linear, nn.Linear) and _eager.is_available(x):
        return _run(x, [Unit(*weight_and_bias(linear))], _ROWS)
    return linear(x)


def shared_mlp(
    in_channels: int,
    channels: Sequence[int],
    activation: Activation,
    norm: Norm,
    activates_last: bool = True,
) -> Mlp:
    """One `LinearNorm` for each width in `channels`."""
    *hidden, last = pairwise([in_channels, *as_counts("channels", channels)])
    layers = [LinearNorm(*pair, activation, norm) for pair in hidden]
    return Mlp(*layers, LinearNorm(*last, activation if activates_last else None, norm))


def compute_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which a linear map of `x` comes out."""
    device = "cuda" if x.is_cuda else x.device.type
    if x.dtype != torch.float64 and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return x.dtype


def precise_linear(x: Tensor, weight: Tensor) -> Tensor:
    """A linear map in the dtype of `x`, whatever autocast says.

    For terms that are subtracted from their neighbours' afterwards, such as those of coordinates.
    """
    with torch.autocast(x.device.type, enabled=False):
        return F.linear(x, weight.to(x.dtype))


def _run(x: Tensor, units: list[Unit], pooling: int) -> Tensor:
    dtype = compute_dtype(units[0].weight)
    if x.dtype != dtype and compute_dtype(x) != dtype:
        raise TypeError(f"features must be {dtype} like the weights, got {x.dtype}")
    job = _eager.Job((x,), units, dtype, dtype, (pooling,))
    return _eager.run(_MLP, job, x.shape[:-1])


def _compose(job: _eager.Job) -> Tensor:
    (x,), (pooling,) = job.inputs, job.options
    masks = iter(job.masks or ())
    for unit in job.units[:-1] if pooling else job.units:
        x = _fused_norm.linear(x, unit, job.dtype)
        x = x if unit.norm is None else _fused_norm.activate(x, unit)
        if unit.dropout:
            x = x * next(masks) / (1 - unit.dropout) if job.masks else F.dropout(x, unit.dropout)
    return _fused_norm.pool(x, job.units[-1], job.dtype, pooling == _MAX_AND_MEAN) if pooling else x


_MLP = _eager.Layer(0, _compose)
