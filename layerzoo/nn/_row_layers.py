"""Linear, LayerNorm and a transformer's MLP for the (R, C) rows of a packed batch."""

import torch.nn.functional as F
from torch import Tensor, nn

from layerzoo.nn._fusing import is_stock
from layerzoo.nn._shared_mlp import compute_dtype
from layerzoo.ops._layer_norm import add_layer_norm, layer_norm_add
from layerzoo.ops._linear import feed_forward, linear
from layerzoo.reference.linear import add_scaled


class RowLinear(nn.Linear):
    """Under autocast it costs the host the same for any number of rows, and launches no casts."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(as_computed(input), self.weight, self.bias)


class RowNorm(nn.LayerNorm):
    """LayerNorm whose result keeps the type of the rows under autocast, with a sum folded in."""

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        return layer_norm_add(input, residual, self.weight, self.bias, self.eps)

    def of_sum(self, rows: Tensor, branch: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor]:
        """`rows + scale * branch`, and its norm."""
        return add_layer_norm(rows, branch, scale, self.weight, self.bias, self.eps)


class FeedForward(nn.Module):
    """`residual + scale * contract(GELU(expand(rows)))`, keeping no hidden rows."""

    def __init__(self, channels: int, hidden: int) -> None:
        super().__init__()
        self.expand = RowLinear(channels, hidden)
        self.contract = RowLinear(hidden, channels)

    def forward(self, rows: Tensor, residual: Tensor, scale: Tensor | None = None) -> Tensor:
        expand, contract, rows = self.expand, self.contract, as_computed(rows)
        is_plain = is_stock(expand, RowLinear) and is_stock(contract, RowLinear)
        if not is_plain or residual.dtype != rows.dtype:
            return add_scaled(residual, contract(F.gelu(expand(rows))), scale)
        parameters = expand.weight, expand.bias, contract.weight, contract.bias
        return feed_forward(rows, *parameters, residual, scale)


def as_computed(rows: Tensor) -> Tensor:
    dtype = compute_dtype(rows)
    return rows if rows.dtype == dtype else rows.to(dtype)
