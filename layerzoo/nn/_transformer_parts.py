"""LayerNorm and the MLP of a transformer block, on (R, C) rows, sparing memory."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from layerzoo.nn._fusing import is_stock
from layerzoo.nn._shared_mlp import compute_dtype
from layerzoo.ops._layer_norm import add_layer_norm, layer_norm_add
from layerzoo.ops._transforms import is_transformed


class RowNorm(nn.LayerNorm):
    """LayerNorm whose result keeps the type of the rows under autocast, with a sum folded in."""

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        return layer_norm_add(input, residual, self.weight, self.bias, self.eps)

    def of_sum(self, rows: Tensor, branch: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor]:
        """`rows + scale * branch`, and its norm."""
        return add_layer_norm(rows, branch, scale, self.weight, self.bias, self.eps)


class FeedForward(nn.Module):
    """Linear, GELU, Linear. The hidden rows, half of a block's memory, are remade in backward."""

    def __init__(self, channels: int, hidden: int) -> None:
        super().__init__()
        self.expand = nn.Linear(channels, hidden)
        self.contract = nn.Linear(hidden, channels)

    def forward(self, rows: Tensor) -> Tensor:
        expand, contract = self.expand, self.contract
        is_plain = is_stock(expand, nn.Linear) and is_stock(contract, nn.Linear)
        is_traced = torch.compiler.is_compiling() or is_transformed()
        if not (is_plain and torch.is_grad_enabled()) or is_traced:
            return contract(F.gelu(expand(rows)))
        return _Recomputed.apply(
            rows.to(compute_dtype(rows)), expand.weight, expand.bias, contract.weight, contract.bias
        )


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, *parameters: Tensor) -> Tensor:
        expand, shift, contract, bias = (value.to(rows.dtype) for value in parameters)
        ctx.save_for_backward(rows, expand, shift, contract)
        return F.linear(F.gelu(F.linear(rows, expand, shift)), contract, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        rows, expand, shift, contract = ctx.saved_tensors
        with torch.autocast(rows.device.type, enabled=False):
            hidden = F.linear(rows, expand, shift)
            grad_contract = grad.T @ F.gelu(hidden)
            slopes = grad @ contract
            torch.ops.aten.gelu_backward.grad_input(slopes, hidden, grad_input=slopes)
            return slopes @ expand, slopes.T @ rows, slopes.sum(0), grad_contract, grad.sum(0)
