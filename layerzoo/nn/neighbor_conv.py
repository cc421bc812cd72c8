"""A convolution over neighbourhoods, built on neighbor_fill."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from layerzoo.nn import _eager, _fused_norm
from layerzoo.nn._choices import Activation, Norm, build_activation, build_norm
from layerzoo.nn._local_layer import LocalLayer, without_padding
from layerzoo.nn._shared_mlp import compute_dtype
from layerzoo.nn._units import Unit, unit_of
from layerzoo.nn.batch_norm_act import normalize
from layerzoo.ops import gather_neighbors, neighbor_fill
from layerzoo.ops._checks import as_count, check_shape, wide_type
from layerzoo.ops._neighbor_filter import filter_neighbors

# A linear map, norm and activation, of rows and of which among them are counted.
_Stage = Callable[[Tensor, Tensor], Tensor]


class NeighborConv(LocalLayer):
    """A local layer: three feature maps, one per axis, filled and convolved per neighbourhood.

    Each map is convolved channel by channel, with a filter whose tap for slot j is
    `taps[j] + slopes[j] * offset`, where `offset` is the neighbour's offset along that map's axis
    in units of the neighbourhood's size. So a map learns both to smooth and to differentiate. A
    linear map mixes the three with the point's own features; the norm and the activation follow.

    Args:
        in_channels: width of the input features.
        out_channels: width of the result.
        k: neighbours per point, as `index` must have.
        axis_channels: the width of each map; by default a quarter of `out_channels`.
        norm: of the maps and the result, as in `EdgeConv`.
        activation: likewise.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        k: int,
        *,
        axis_channels: int | None = None,
        norm: Norm = "batch_norm",
        activation: Activation = "relu",
    ) -> None:
        super().__init__(in_channels, out_channels, k)
        if axis_channels is None:
            axis_channels = math.ceil(out_channels / 4)
        width = as_count("axis_channels", axis_channels, 1)
        self.maps = nn.Linear(in_channels, 3 * width, bias=False)
        self.maps_norm = build_norm(norm, 3 * width)
        self.maps_activation = build_activation(activation)
        self.taps = nn.Parameter(torch.randn(3, width, k, 1) * 0.1)
        self.slopes = nn.Parameter(torch.ones(3, width, k, 1))
        self.mix = nn.Linear(3 * width + in_channels, out_channels, bias=False)
        self.norm = build_norm(norm, out_channels)
        self.activation = build_activation(activation)

    def _convolve(self, points: Tensor, features: Tensor, index: Tensor) -> Tensor:
        if index.shape[2] != self.k:
            check_shape("index", index, *points.shape[:2], self.k)
        children, weights = self._modules, (self.taps, self.slopes)
        maps = unit_of(children["maps"], children["maps_norm"], children["maps_activation"])
        mix = unit_of(children["mix"], children["norm"], children["activation"])
        if maps is None or mix is None:
            return _fill_and_filter(points, features, index, *weights, self._map, self._mix)
        dtype, options = compute_dtype(features), (torch.are_deterministic_algorithms_enabled(),)
        job = _eager.Job((features, index, points), (maps, mix), dtype, dtype, options, weights)
        if not _eager.takes_points(points, dtype):
            return _compose(job)
        return _eager.run(_NEIGHBOR_CONV, job, points.shape[:2])

    def _map(self, rows: Tensor, counted: Tensor) -> Tensor:
        return normalize(self.maps(rows), self.maps_norm, self.maps_activation, None, counted)

    def _mix(self, rows: Tensor, counted: Tensor) -> Tensor:
        return normalize(self.mix(rows), self.norm, self.activation, None, counted)


def _fill_and_filter(
    points: Tensor,
    features: Tensor,
    index: Tensor,
    taps: Tensor,
    slopes: Tensor,
    to_maps: _Stage,
    mix: _Stage,
) -> Tensor:
    counted, features = without_padding(features, index)
    # Slot by slot, not point by point: sums over a neighbourhood then run over whole rows.
    slots = index.mT.contiguous()
    offsets = _relative_offsets(points, slots)
    maps = to_maps(features, counted)
    x, y, z = maps.unflatten(2, (3, -1)).permute(2, 0, 3, 1).contiguous().unbind()
    wide = wide_type(x.dtype)
    weights = taps.squeeze(3).to(wide), slopes.squeeze(3).to(wide)
    convolved = filter_neighbors(*neighbor_fill(x, y, z, slots + 1), offsets.to(wide), *weights)
    return mix(torch.cat([convolved.mT, features], dim=2), counted)


def _relative_offsets(points: Tensor, slots: Tensor) -> Tensor:
    """(B, 3, k, N) from a (B, k, N) index, with a root mean square of 1 in each neighbourhood."""
    points = points.to(wide_type(points.dtype))
    offsets = gather_neighbors(points, slots) - points.unsqueeze(1)
    offsets = offsets.where(slots.unsqueeze(3) >= 0, 0).permute(0, 3, 1, 2).contiguous()
    return offsets * (offsets.square().mean((1, 2), keepdim=True) + 1e-12).rsqrt()


def _compose(job: _eager.Job) -> Tensor:
    def stage(unit: Unit) -> _Stage:
        return lambda rows, counted: _fused_norm.activate(
            _fused_norm.linear(rows, unit, job.dtype), unit, counted
        )

    (features, index, points), (taps, slopes), (maps, mix) = job.inputs, job.extra, job.units
    return _fill_and_filter(points, features, index, taps, slopes, stage(maps), stage(mix))


_NEIGHBOR_CONV = _eager.Layer(2, _compose)
