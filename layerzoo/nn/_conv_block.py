"""A submanifold convolution, a linear map, LayerNorm and a residual, as one node of autograd.

Besides the host's time, it saves two passes over the rows: the residual's gradient is added inside
the convolution's kernel, and that of the convolution's bias follows from the linear map's.
"""

from typing import Any

import torch
from torch import Tensor

from layerzoo.nn import _conv_kernels as bare
from layerzoo.nn import _row_kernels as kernels
from layerzoo.nn._nodes import composed_gradients, direct_apply, needs_composed_gradient
from layerzoo.nn._row_layers import RowLinear, RowNorm
from layerzoo.nn.sparse_conv import SubmanifoldConv
from layerzoo.nn.sparse_tensor import SparseTensor
from layerzoo.ops import convolve
from layerzoo.ops._layer_norm import layer_norm_add
from layerzoo.ops._linear import linear

_CLASSES = SubmanifoldConv, RowLinear, RowNorm


def conv_block(
    conv: SubmanifoldConv, mix: RowLinear, norm: RowNorm, x: SparseTensor, residual: Tensor
) -> Tensor:
    """`norm(mix(conv(x).features), residual)`, which is also what runs wherever the node can't."""
    rows = x.features
    parameters = kernels.parameters_for(rows, (conv, mix, norm), _CLASSES)
    if parameters and conv.norm is None and residual.dtype == rows.dtype:
        table = x.grid._own_table(conv.window)
        if table._mirrored:
            return _apply((table, norm.eps, residual is rows), rows, residual, *parameters)
    return norm(mix(conv(x).features), residual)


class _ConvBlock(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, rows: Tensor, residual: Tensor, *parameters: Tensor) -> Tensor:
        table, eps, _ = ctx.call = call
        route = *table._prepare(True, False, False), False, False
        with torch._C._AutoDispatchBelowAutograd():
            sums = bare.convolve(rows, *parameters[:2], *route)
            mixed = kernels.linear(sums, *parameters[2:4])
            out = kernels.layer_norm_add(mixed, residual, *parameters[4:], eps)
        ctx.save_for_backward(rows, *parameters, sums, mixed)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        table, eps, is_identity = ctx.call
        *inputs, sums, mixed = ctx.saved_tensors
        prepared = table._prepare(True, False, True)
        if needs_composed_gradient(grad):

            def formula(rows: Tensor, *parameters: Any) -> Tensor:
                sums = convolve._convolve(rows, *parameters[:2], *prepared, False, False)
                gain, offset = parameters[4:]
                return layer_norm_add(linear(sums, *parameters[2:4]), None, gain, offset, eps)

            to_rows, *to_parameters = composed_gradients(formula, inputs, grad)
            return None, to_rows, grad, *to_parameters
        rows, weight, _, mixing, _, gain, _ = inputs
        with torch._C._AutoDispatchBelowAutograd():
            inner, _, *to_norm = kernels.layer_norm_backward(grad, None, mixed, None, gain, eps)
            inner, *to_mix = kernels.linear_backward(inner, sums, mixing, True)
            to_conv = bare.correlate(rows, inner, *prepared, False, False, True), to_mix[1] @ mixing
            if is_identity:
                to_rows = convolve.convolve_back_and_add(
                    inner, weight.mT, *prepared[:2], grad, False
                )
            else:
                to_rows = bare.convolve(inner, weight.mT, None, *prepared, True, False)
        return None, to_rows, None if is_identity else grad, *to_conv, *to_mix, *to_norm


_apply = direct_apply(_ConvBlock)
