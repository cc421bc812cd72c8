"""Two submanifold convolutions with their norms and a residual, as one node of autograd.

A U-Net is mostly such pairs, and the host takes longer to walk through their modules than a GPU
takes to run them. The node also keeps a quarter less, since it computes the activation between the
two again, and it adds the shortcut's gradient inside the convolution's kernel.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerzoo.nn import _conv_kernels as bare
from layerzoo.nn._fusing import is_stock
from layerzoo.nn._nodes import (
    composed_gradients,
    direct_apply,
    is_eager,
    needs_composed_gradient,
    norm_of,
)
from layerzoo.nn.sparse_conv import SubmanifoldConv
from layerzoo.nn.sparse_tensor import SparseTensor
from layerzoo.ops import _batch_norm_act as steps
from layerzoo.ops import convolve
from layerzoo.ops.neighbor_table import NeighborTable


class _Unit(NamedTuple):
    parameters: tuple[Tensor, Tensor, Tensor]  # the convolution's weight, and the norm's two
    running: tuple[Any, ...]
    settings: tuple[float, float, bool]  # eps, the slope below 0, and False for no GELU
    training: bool


def residual_pair(
    first: SubmanifoldConv, second: SubmanifoldConv, x: SparseTensor, residual: Tensor
) -> SparseTensor:
    """`second(first(x), residual)`, which is also what runs wherever the node can't."""
    if is_eager():
        features = x.features
        one, two = _unit_of(first, features.dtype), _unit_of(second, features.dtype)
        if one and two and _fits(one, two, features, residual) and _share_a_table(first, second, x):
            table = x.grid._own_table(first.window)
            if table._mirrored and one.training and two.training:
                call = table, one, two, residual is features
                out = _apply(call, features, residual, *one.parameters, *two.parameters)
                return SparseTensor._of(out, x.grid)
            if not (one.training or two.training or torch.is_grad_enabled()):
                return SparseTensor._of(_infer(table, one, two, features, residual), x.grid)
    return second(first(x), residual)


def _unit_of(layer: Any, dtype: torch.dtype) -> _Unit | None:
    if not is_stock(layer, SubmanifoldConv) or layer.bias is not None:
        return None
    weight, norm = layer._parameters.get("weight"), norm_of(layer._modules.get("norm"), dtype)
    # The result must tell the gate, which takes a leaky ReLU.
    if weight is None or norm is None or norm.settings[2] or norm.settings[1] == 1:
        return None
    return _Unit((weight, *norm.affine), *norm[1:])


def _share_a_table(first: SubmanifoldConv, second: SubmanifoldConv, x: SparseTensor) -> bool:
    return first.window == second.window and len(first.window.stride) == x.grid.coords.shape[1]


def _fits(one: _Unit, two: _Unit, features: Tensor, residual: Tensor) -> bool:
    """Whether no cast is needed, and no error due, which the layers would word better."""
    before, after = one.parameters[0], two.parameters[0]
    return (
        features.dtype == residual.dtype == convolve.product_type(features, before)
        and before.dtype == after.dtype
        and features.device == before.device == residual.device
        and (features.shape[1], after.shape[1]) == before.shape[1:]
        and residual.shape == (features.shape[0], after.shape[2])
    )


def _infer(table: NeighborTable, one: _Unit, two: _Unit, out: Tensor, residual: Tensor) -> Tensor:
    rows, order = table._prepare(True, False, False)[:2]
    tf32 = convolve.allows_tf32(out)
    for ((weight, *affine), running, (eps, slope, _), _), added in ((one, None), (two, residual)):
        out = bare.convolve_and_normalize(
            out, weight, None, rows, None, order, *running, *affine, eps, added, slope, tf32
        )
    return out


class _ResidualPair(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, x: Tensor, residual: Tensor, *parameters: Tensor) -> Tensor:
        table, one, two, is_identity = call
        tf32 = convolve.allows_tf32(x)
        route = *table._prepare(True, False, False), False, tf32
        with torch._C._AutoDispatchBelowAutograd():
            sums = bare.convolve(x, parameters[0], None, *route)
            middle, moments = bare.train(
                sums, None, None, *parameters[1:3], *one.running, *one.settings
            )
            last = bare.convolve(middle, parameters[3], None, *route)
            out, last_moments = bare.train(
                last, residual, None, *parameters[4:], *two.running, *two.settings
            )
        ctx.save_for_backward(x, *parameters, sums, moments, last, last_moments, out)
        ctx.call = table, one.settings, two.settings, is_identity, tf32
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if needs_composed_gradient(grad):
            return None, *_composed_gradients(ctx, grad)
        table, settings, last_settings, is_identity, tf32 = ctx.call
        x, *parameters, sums, moments, last, last_moments, out = ctx.saved_tensors
        weight, gain, shift, last_weight, *last_affine = parameters
        # The pairs are listed only now, when the forward pass's peak of memory is over.
        prepared = table._prepare(True, False, True)
        back, across = (*prepared, True, tf32), (*prepared, False, tf32, weight.dtype != x.dtype)
        norm = None, gain, shift, moments, None, None, *settings
        last_norm = None, *last_affine, last_moments, None, None, *last_settings
        with torch._C._AutoDispatchBelowAutograd():
            grad, gated, *to_last_affine = bare.differentiate(
                grad, None, True, last, out, *last_norm
            )
            to_last_weight = bare.correlate(bare.normalize(sums, None, *norm, ""), grad, *across)
            grad = bare.convolve(grad, last_weight.mT, None, *back)
            grad, _, *to_affine = bare.differentiate(grad, None, True, sums, None, *norm)
            to_weight = bare.correlate(x, grad, *across)
            if is_identity:
                to_inputs = (
                    convolve.convolve_back_and_add(grad, weight.mT, *prepared[:2], gated, tf32),
                    None,
                )
            else:
                to_inputs = bare.convolve(grad, weight.mT, None, *back), gated
        return None, *to_inputs, to_weight, *to_affine, to_last_weight, *to_last_affine


_apply = direct_apply(_ResidualPair)


def _composed_gradients(ctx: Any, grad: Tensor) -> list[Tensor | None]:
    """Runs the pair again with ops that have derivatives, and that move no running statistics."""
    table, settings, (eps, slope, _), _, tf32 = ctx.call
    *inputs, _, moments, _, last_moments, out = ctx.saved_tensors
    route = *table._prepare(True, False, False), False, tf32
    gated = grad.where(out > 0, grad * slope)

    def formula(x: Tensor, *parameters: Tensor) -> Tensor:
        sums = convolve._convolve(x, parameters[0], None, *route)
        middle = steps.apply(sums, None, None, *parameters[1:3], moments, None, None, *settings, "")
        last = convolve._convolve(middle, parameters[3], None, *route)
        norm = *parameters[4:], last_moments, None, None, eps, 1.0, False, ""
        return steps.apply(last, None, None, *norm)

    to_x, *to_parameters = composed_gradients(formula, inputs, gated)
    return [to_x, gated, *to_parameters]
