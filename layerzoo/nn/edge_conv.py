"""DGCNN's edge convolution, computed without a tensor of edges."""

import torch
from torch import Tensor

from layerzoo.nn import _fused_norm
from layerzoo.nn._checks import check_local_inputs
from layerzoo.nn._shared_mlp import check_slope, compute_dtype, precise_linear
from layerzoo.ops._checks import as_count

_MOST_SLOTS = torch.iinfo(torch.int16).max


class EdgeConv(torch.nn.Module):
    """`max_j LeakyReLU(BatchNorm(linear([f_j - f_i, f_i])))` over each point's neighbours `j`.

    BatchNorm's statistics are taken over all edges. Empty slots count nowhere, and a point with no
    neighbour gives 0. The layer can't be differentiated twice.

    Args:
        in_channels: width of the input features.
        out_channels: width of the result.
        k: neighbours per point. No weight depends on it, so `index` may have another number.
        negative_slope: of the leaky ReLU.
    """

    def __init__(
        self, in_channels: int, out_channels: int, k: int, *, negative_slope: float = 0.2
    ) -> None:
        super().__init__()
        self.in_channels = as_count("in_channels", in_channels, 1)
        self.out_channels = as_count("out_channels", out_channels, 1)
        self.k = as_count("k", k, 1)
        self.negative_slope = check_slope(negative_slope)
        self.linear = torch.nn.Linear(2 * in_channels, out_channels, bias=False)
        self.norm = torch.nn.BatchNorm1d(out_channels)

    def forward(self, points: Tensor, features: Tensor, index: Tensor) -> Tensor:
        """`(B, N, 3)`, `(B, N, in_channels)`, `(B, N, k)` to `(B, N, out_channels)`."""
        check_local_inputs(points, features, index, self.in_channels, self.linear.weight)
        if not 1 <= index.shape[2] <= _MOST_SLOTS:
            raise ValueError(f"index must have 1 to {_MOST_SLOTS} slots, got {index.shape[2]}")
        # An edge is u_j + v_i, so the linear map runs once a point.
        difference, own = self.linear.weight.chunk(2, dim=1)
        uv = precise_linear(features, torch.cat([difference, own - difference]))
        pooled = _fused_norm.pool_edges(uv, index, self.norm, self.negative_slope)
        return pooled.to(compute_dtype(features))

    def extra_repr(self) -> str:
        return f"k={self.k}, negative_slope={self.negative_slope}"
