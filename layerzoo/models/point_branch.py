"""MLPs on each point, around the voxels of a scene network, after Liu et al. 2019 (PVCNN)."""

import torch
from torch import Tensor, nn

from layerzoo.nn._row_layers import RowLinear, RowNorm

# Gives places that are spread evenly over a cell a deviation of 1, like standardised features.
_PLACE_GAIN = 12**0.5


def _layers(before: int, width: int) -> list[nn.Module]:
    # LayerNorm, so that a point outside all voxels enters no statistic.
    return [
        *(RowLinear(before, width), RowNorm(width), nn.ReLU()),
        *(RowLinear(width, width), RowNorm(width), nn.ReLU()),
    ]


class PointEmbedding(nn.Module):
    """A point's features and its place in its cell, followed by an MLP of those."""

    def __init__(self, in_channels: int, width: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(*_layers(in_channels + 3, width))

    @staticmethod
    def out_channels(in_channels: int, width: int) -> int:
        return in_channels + 3 + width

    def forward(self, cells: Tensor, features: Tensor, placed: Tensor) -> Tensor:
        """`cells` are the points in units of the voxel size, and `placed` those in a voxel."""
        places = (cells - cells.floor() - 0.5) * _PLACE_GAIN
        rows = torch.cat([features, places.to(features.dtype)], dim=1).where(placed, 0)
        return torch.cat([rows, self.mlp(rows).to(rows.dtype)], dim=1)


class PointClassifier(nn.Module):
    """Logits from a point's `own` channels, embedded or late, and `width` of its voxel."""

    def __init__(self, own: int, width: int, num_classes: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(*_layers(own + width, width), RowLinear(width, num_classes))

    def forward(self, embedded: Tensor, late: Tensor, context: Tensor, placed: Tensor) -> Tensor:
        own = [embedded, late.where(placed, 0)] if late.shape[1] else [embedded]
        rows = torch.cat([*(part.to(context.dtype) for part in own), context], dim=1)
        return self.mlp(rows).where(placed, 0)
