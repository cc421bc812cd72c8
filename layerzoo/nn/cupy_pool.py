"""A local layer whose kernels are written in CuPy."""

import torch
from torch import Tensor, nn

from layerzoo.nn._checks import check_local_inputs
from layerzoo.nn._cupy_max import neighbor_max
from layerzoo.ops._checks import as_count, wide_type


class CupyPool(nn.Module):
    """`relu(norm(max_j(A f_j + B (p_j - p_i))))` over the neighbours j of each point i.

    The maximum and its gradient are array ops: CuPy kernels on a GPU, NumPy on the CPU. `k` is
    part of the local-layer contract; any number of neighbours works.
    """

    def __init__(self, in_channels: int, out_channels: int, k: int) -> None:
        super().__init__()
        self.in_channels = as_count("in_channels", in_channels, 1)
        self.out_channels = as_count("out_channels", out_channels, 1)
        self.k = as_count("k", k, 1)
        self.from_features = nn.Linear(in_channels, out_channels, bias=False)
        self.from_points = nn.Linear(3, out_channels, bias=False)
        self.norm = nn.BatchNorm1d(out_channels)

    def forward(self, points: Tensor, features: Tensor, index: Tensor) -> Tensor:
        """(B, N, 3), (B, N, in_channels) and (B, N, k) to (B, N, out_channels)."""
        check_local_inputs(points, features, index, self.in_channels, self.from_features.weight)

        # B p_i is the same for all of a point's neighbours, so it is subtracted after the maximum.
        # That difference cancels, hence the full precision and the centring.
        weight = self.from_points.weight
        wide = wide_type(weight.dtype)
        with torch.autocast(points.device.type, enabled=False):
            centered = (points - points.mean(1, keepdim=True)).to(wide)
            position = nn.functional.linear(centered, weight.to(wide))
        projected = self.from_features(features)
        largest, winner = neighbor_max(projected + position, index)
        pooled = (largest - position).where(winner >= 0, 0).to(projected.dtype)
        return self.norm(pooled.flatten(0, 1)).relu().view_as(pooled)
