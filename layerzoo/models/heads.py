"""Heads that reduce an encoder's levels to one vector for the cloud, and classify it."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from layerzoo.models.base import Level


class JoinedPool(nn.Module):
    """Joins levels of one resolution, lifts them to `width`, and takes their max and mean."""

    def __init__(self, channels: Sequence[int], width: int, negative_slope: float = 0.0) -> None:
        super().__init__()
        self.lift = nn.Linear(sum(channels), width, bias=False)
        self.norm = nn.BatchNorm1d(width)
        self.negative_slope = negative_slope
        self.out_channels = 2 * width

    def forward(self, levels: list[Level]) -> Tensor:
        lifted = self.lift(torch.cat([level.features for level in levels], dim=2))
        rows = F.leaky_relu(self.norm(lifted.flatten(0, 1)), self.negative_slope).view_as(lifted)
        return torch.cat([rows.max(1).values, rows.mean(1)], dim=1)


def classifier(
    widths: Sequence[int], num_classes: int, dropout: float, negative_slope: float = 0.0
) -> nn.Sequential:
    """An MLP from `widths[0]` channels, with BatchNorm and dropout after each hidden layer."""
    layers: list[nn.Module] = []
    for before, after in pairwise(widths):
        layers += [
            nn.Linear(before, after, bias=False),
            nn.BatchNorm1d(after),
            nn.LeakyReLU(negative_slope),
            nn.Dropout(dropout),
        ]
    return nn.Sequential(*layers, nn.Linear(widths[-1], num_classes))
