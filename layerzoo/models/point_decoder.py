"""The head of an autoencoder: from one vector a cloud to its points."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from layerzoo.ops._checks import as_count


class PointDecoder(nn.Module):
    """An MLP from (B, in_channels) to (B, num_points, 3)."""

    def __init__(
        self, in_channels: int, num_points: int, widths: Sequence[int] = (512, 1024)
    ) -> None:
        super().__init__()
        self.num_points = as_count("num_points", num_points, 1)
        self.hidden = nn.Sequential()
        for before, after in pairwise([in_channels, *widths]):
            self.hidden.extend([nn.Linear(before, after), nn.LayerNorm(after), nn.ReLU()])
        self.coordinates = nn.Linear(widths[-1], 3 * num_points)

    def forward(self, code: Tensor) -> Tensor:
        hidden = self.hidden(code).to(self.coordinates.weight.dtype)
        # In bfloat16, points would snap to a grid of 1/256 of their distance from the origin.
        with torch.autocast(code.device.type, enabled=False):
            return self.coordinates(hidden).unflatten(1, (self.num_points, 3))
