"""A local layer: each point takes a mean of its neighbours, weighted by where they lie."""

import torch
from torch import Tensor, nn

from layerzoo.ops import gather_neighbors, reduce_neighbors


class AttentivePool(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, k: int, hidden: int = 16) -> None:
        super().__init__()
        self.score = nn.Sequential(nn.Linear(3, hidden), nn.ReLU(), nn.Linear(hidden, 1))
        self.linear = nn.Linear(2 * in_channels, out_channels, bias=False)
        self.norm = nn.BatchNorm1d(out_channels)

    def forward(self, points: Tensor, features: Tensor, index: Tensor) -> Tensor:
        offsets = gather_neighbors(points, index) - points[:, :, None]  # (B, N, k, 3)
        scores = self.score(offsets).squeeze(3).masked_fill(index < 0, -torch.inf)
        pooled = reduce_neighbors(features, index, "sum", weights=scores.softmax(2))
        mixed = self.linear(torch.cat([features, pooled - features], 2))
        return self.norm(mixed.flatten(0, 1)).relu().view_as(mixed)
