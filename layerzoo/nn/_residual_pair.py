"""Two submanifold convolutions with their norms and a residual, as one native call each way.

A U-Net is mostly such pairs, and the host takes longer to walk through their modules than a GPU
takes to run them. The node also keeps a quarter less, since it computes the activation between the
two again, and it adds the shortcut's gradient inside the convolution's kernel. csrc/residual_pair
describes the arguments.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerzoo.nn import _eager
from layerzoo.nn._fusing import is_stock
from layerzoo.nn._nodes import composed_gradients, direct_apply, needs_composed_gradient, norm_of
from layerzoo.nn.sparse_conv import SubmanifoldConv
from layerzoo.nn.sparse_tensor import SparseTensor
from layerzoo.ops import _batch_norm_act as steps
from layerzoo.ops import convolve

_ROUTE = "float[] settings, Tensor index, Tensor? order, bool tf32"
_INPUTS = "Tensor x, Tensor residual, Tensor[] parameters"
_infer = _eager.declare(f"pair_infer({_INPUTS}, Tensor[] buffers, {_ROUTE}) -> Tensor")
_forward = _eager.declare(
    f"pair_forward({_INPUTS}, Tensor(a!)[] buffers, {_ROUTE}) -> (Tensor, Tensor, Tensor)"
)
_backward = _eager.declare(
    "pair_backward(Tensor grad, Tensor x, Tensor out, Tensor sums, Tensor moments, "
    f"Tensor[] parameters, {_ROUTE}, Tensor? pairs, bool is_identity) -> Tensor[]"
)


class _Pair(NamedTuple):
    """Three of each for either layer."""

    parameters: list[Tensor]
    buffers: list[Tensor]
    settings: list[float]
    training: bool


def residual_pair(
    first: SubmanifoldConv, second: SubmanifoldConv, x: SparseTensor, residual: Tensor
) -> SparseTensor:
    """`second(first(x), residual)`, which is also what runs wherever the node can't."""
    features, grid = x.features, x.grid
    if _eager.is_available(features, "residual_pair"):
        pair = _describe(first, second, features.dtype)
        if pair and _fits(pair, features, residual) and _share_a_table(first, second, x):
            table = grid._own_table(first.window)
            if table._mirrored if pair.training else not torch.is_grad_enabled():
                route = table._rows, table._row_order(), convolve.allows_tf32(features)
                if pair.training:
                    out = _apply((pair, table, route), features, residual, *pair.parameters)
                else:
                    out = _infer(features, residual, *pair[:3], *route)
                return SparseTensor._of(out, grid)
    return second(first(x), residual)


def _describe(first: Any, second: Any, dtype: torch.dtype) -> _Pair | None:
    """None unless kernels can stand in for both layers, and their norms are in one mode."""
    parameters: list[Tensor] = []
    buffers: list[Tensor] = []
    settings: list[float] = []
    modes = []
    for layer in (first, second):
        if not is_stock(layer, SubmanifoldConv) or layer.bias is not None:
            return None
        weight, norm = layer._parameters.get("weight"), norm_of(layer._modules.get("norm"), dtype)
        if weight is None or norm is None:
            return None
        affine, (mean, variance, batches, momentum), (eps, slope, is_gelu), training = norm
        # The result must tell the gate, which takes a leaky ReLU.
        if is_gelu or slope == 1 or batches is None:
            return None
        parameters += weight, *affine
        buffers += mean, variance, batches
        settings += eps, slope, momentum
        modes.append(training)
    return _Pair(parameters, buffers, settings, modes[0]) if modes[0] == modes[1] else None


def _share_a_table(first: SubmanifoldConv, second: SubmanifoldConv, x: SparseTensor) -> bool:
    return first.window == second.window and len(first.window.stride) == x.grid.coords.shape[1]


def _fits(pair: _Pair, features: Tensor, residual: Tensor) -> bool:
    """Whether no cast is needed, and no error due, which the layers would word better."""
    before, after = pair.parameters[::3]
    rows, channels = features.shape
    (_, taken, middle), (_, given, width) = before.shape, after.shape
    return (
        features.dtype == residual.dtype == convolve.product_type(features, before)
        and before.dtype == after.dtype
        and features.device == before.device == residual.device
        and (channels, middle) == (taken, given)
        and residual.shape == (rows, width)
    )


class _ResidualPair(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, x: Tensor, residual: Tensor, *parameters: Tensor) -> Tensor:
        pair, table, route = call
        out, *tape = _forward(x, residual, parameters, pair.buffers, pair.settings, *route)
        ctx.save_for_backward(x, out, *tape, *parameters)
        ctx.call = pair.settings, table, route, residual is x
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if needs_composed_gradient(grad):
            return None, *_composed_gradients(ctx, grad)
        settings, table, route, is_identity = ctx.call
        saved = ctx.saved_tensors
        # The pairs are listed only now, when the forward pass's peak of memory is over.
        found = _backward(
            grad, *saved[:4], saved[4:], settings, *route, table._pairs(), is_identity
        )
        if is_identity:
            found.insert(1, None)
        return None, *found


_apply = direct_apply(_ResidualPair)


def _composed_gradients(ctx: Any, grad: Tensor) -> list[Tensor | None]:
    """Runs the pair again with ops that have derivatives, and that move no running statistics."""
    (eps, slope, _, last_eps, last_slope, _), table, (*_, tf32), _ = ctx.call
    x, out, _, both, *parameters = ctx.saved_tensors
    widths = [4 * weight.shape[2] for weight in parameters[::3]]
    moments, last_moments = (part.view(4, -1) for part in both.split(widths))
    route = *table._prepare(True, False, False), False, tf32
    gated = grad.where(out > 0, grad * last_slope)

    def formula(x: Tensor, *parameters: Tensor) -> Tensor:
        sums = convolve._convolve(x, parameters[0], None, *route)
        norm = *parameters[1:3], moments, None, None, eps, slope, False, ""
        last = convolve._convolve(steps.apply(sums, None, None, *norm), parameters[3], None, *route)
        norm = *parameters[4:], last_moments, None, None, last_eps, 1.0, False, ""
        return steps.apply(last, None, None, *norm)

    to_x, *to_parameters = composed_gradients(formula, [x, *parameters], gated)
    return [to_x, gated, *to_parameters]
