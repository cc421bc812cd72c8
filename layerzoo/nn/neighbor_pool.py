"""A per-point MLP with a position encoding, pooled over neighbours."""

import torch
from torch import Tensor

from layerzoo.nn import _fused_norm
from layerzoo.nn._checks import check_local_inputs
from layerzoo.nn._shared_mlp import LinearNorm, precise_linear
from layerzoo.ops import reduce_neighbors
from layerzoo.ops._checks import as_count, wide_type


class NeighborPool(torch.nn.Module):
    """`ReLU(BatchNorm(max_j (mlp(f_j) + position(p_j - p_i))))` over each point's neighbours `j`.

    `mlp` is linear, BatchNorm, ReLU, linear, and `position` is linear. Both run once a point, and
    the statistics are taken over points. A point with no neighbour pools to 0. The layer can't be
    differentiated twice.

    Args:
        in_channels: width of the input features.
        out_channels: width of the result.
        k: neighbours per point. No weight depends on it, so `index` may have another number.
    """

    def __init__(self, in_channels: int, out_channels: int, k: int) -> None:
        super().__init__()
        self.in_channels = as_count("in_channels", in_channels, 1)
        self.out_channels = as_count("out_channels", out_channels, 1)
        self.k = as_count("k", k, 1)
        self.mlp = torch.nn.Sequential(
            LinearNorm(in_channels, out_channels),
            torch.nn.Linear(out_channels, out_channels, bias=False),
        )
        self.position = torch.nn.Linear(3, out_channels, bias=False)
        self.norm = torch.nn.BatchNorm1d(out_channels)
        # Neighbours are about a tenth of an object apart, while the features have unit variance.
        torch.nn.init.normal_(self.position.weight, std=5.0)

    def forward(self, points: Tensor, features: Tensor, index: Tensor) -> Tensor:
        """`(B, N, 3)`, `(B, N, in_channels)`, `(B, N, k)` to `(B, N, out_channels)`."""
        check_local_inputs(points, features, index, self.in_channels, self.position.weight)
        hidden = self.mlp(features)
        # The encoding is linear, so that of p_i leaves the max.
        position = precise_linear(points.to(wide_type(hidden.dtype)), self.position.weight)
        pooled = reduce_neighbors(hidden + position, index, "max") - position
        pooled = pooled.to(hidden.dtype).where((index >= 0).any(dim=-1, keepdim=True), 0)
        return _fused_norm.activate(pooled, self.norm, 0.0)

    def extra_repr(self) -> str:
        return f"k={self.k}"
