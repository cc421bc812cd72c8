"""A convolution over neighbourhoods, built on neighbor_fill."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from layerzoo.nn._checks import check_local_inputs
from layerzoo.ops import neighbor_fill
from layerzoo.ops._checks import as_count, check_shape
from layerzoo.reference.common import check_range


class NeighborConv(nn.Module):
    """A local layer: three feature maps, one per axis, filled and convolved per neighbourhood.

    Each map is convolved channel by channel, with a filter whose tap for slot j is
    `taps[j] + slopes[j] * offset`, where `offset` is the neighbour's offset along that map's axis
    in units of the neighbourhood's size. So a map learns both to smooth and to differentiate. A
    linear map mixes the three with the point's own features; BatchNorm and ReLU follow.

    Args:
        axis_channels: the width of each map; by default a quarter of `out_channels`.
    """

    def __init__(
        self, in_channels: int, out_channels: int, k: int, *, axis_channels: int | None = None
    ) -> None:
        super().__init__()
        self.in_channels = as_count("in_channels", in_channels, 1)
        self.out_channels = as_count("out_channels", out_channels, 1)
        self.k = as_count("k", k, 1)
        if axis_channels is None:
            axis_channels = math.ceil(out_channels / 4)
        width = as_count("axis_channels", axis_channels, 1)
        self.maps = nn.Linear(in_channels, 3 * width, bias=False)
        self.maps_norm = nn.BatchNorm1d(3 * width)
        self.taps = nn.Parameter(torch.randn(3, width, k, 1) * 0.1)
        self.slopes = nn.Parameter(torch.ones(3, width, k, 1))
        self.mix = nn.Linear(3 * width + in_channels, out_channels, bias=False)
        self.norm = nn.BatchNorm1d(out_channels)

    def forward(self, points: Tensor, features: Tensor, index: Tensor) -> Tensor:
        """(B, N, 3), (B, N, C) and (B, N, k) give (B, N, C')."""
        check_local_inputs(points, features, index, self.in_channels, self.maps.weight)
        check_shape("index", index, *points.shape[:2], self.k)
        # The fill takes any negative index for empty. A GPU is spared this check's launches.
        if index.is_cpu:
            check_range("index", index, -1, points.shape[1] - 1)
        # Slot by slot, not point by point: sums over a neighbourhood then run over whole rows.
        table = (index + 1).mT.contiguous()
        x, y, z = F.relu(self.maps_norm(self.maps(features).mT)).chunk(3, dim=1)
        offsets = _relative_offsets(points, table).to(x.dtype)
        taps, slopes = self.taps.to(x.dtype), self.slopes.to(x.dtype)

        convolved = []
        for axis, filled in enumerate(neighbor_fill(x, y, z, table)):
            filters = taps[axis] + slopes[axis] * offsets[:, axis, None]
            convolved.append((filled.view_as(filters) * filters).mean(2).mT)
        mixed = self.mix(torch.cat([*convolved, features], dim=2))
        return F.relu(self.norm(mixed.flatten(0, 1))).view_as(mixed)


def _relative_offsets(points: Tensor, table: Tensor) -> Tensor:
    """(B, 3, k, N) from a (B, k, N) table, with a root mean square of 1 in each neighbourhood."""
    axes = points.mT.to(torch.promote_types(points.dtype, torch.float32))
    x, y, z = axes.chunk(3, dim=1)
    neighbors = torch.cat(neighbor_fill(x, y, z, table), dim=1).unflatten(2, table.shape[1:])
    offsets = (neighbors - axes.unsqueeze(2)).where(table.unsqueeze(1) > 0, 0)
    return offsets * (offsets.square().mean((1, 2), keepdim=True) + 1e-12).rsqrt()
