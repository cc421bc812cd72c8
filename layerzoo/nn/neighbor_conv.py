"""A convolution over neighbourhoods, built on neighbor_fill."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from layerzoo.nn._checks import check_local_inputs
from layerzoo.ops import gather_neighbors, neighbor_fill
from layerzoo.ops._checks import as_count, check_shape, wide_type
from layerzoo.ops._neighbor_filter import filter_neighbors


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
        # Slot by slot, not point by point: sums over a neighbourhood then run over whole rows.
        slots = index.mT.contiguous()
        offsets = _relative_offsets(points, slots)
        maps = self.maps(features)
        maps = F.relu(self.maps_norm(maps.flatten(0, 1))).view_as(maps)
        x, y, z = maps.unflatten(2, (3, -1)).permute(2, 0, 3, 1).contiguous().unbind()
        wide = wide_type(x.dtype)
        taps, slopes = self.taps.squeeze(3).to(wide), self.slopes.squeeze(3).to(wide)
        filled = neighbor_fill(x, y, z, slots + 1)
        convolved = filter_neighbors(*filled, offsets.to(wide), taps, slopes)
        mixed = self.mix(torch.cat([convolved.mT, features], dim=2))
        return F.relu(self.norm(mixed.flatten(0, 1))).view_as(mixed)


def _relative_offsets(points: Tensor, slots: Tensor) -> Tensor:
    """(B, 3, k, N) from a (B, k, N) index, with a root mean square of 1 in each neighbourhood."""
    points = points.to(wide_type(points.dtype))
    offsets = gather_neighbors(points, slots) - points.unsqueeze(1)
    offsets = offsets.where(slots.unsqueeze(3) >= 0, 0).permute(0, 3, 1, 2).contiguous()
    return offsets * (offsets.square().mean((1, 2), keepdim=True) + 1e-12).rsqrt()
