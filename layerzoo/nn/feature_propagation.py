"""The upsampling stage of PointNet++ and PointNeXt."""

from collections.abc import Sequence

import torch
from torch import Tensor

from layerzoo.nn._checks import check_features, check_like_weight, check_same_layout, first_weight
from layerzoo.nn._choices import Activation, Norm
from layerzoo.nn._ragged import Packing
from layerzoo.nn._shared_mlp import shared_mlp
from layerzoo.ops import interpolate
from layerzoo.ops._checks import as_count, as_number


class FeaturePropagation(torch.nn.Module):
    """Interpolates a coarse level's features at a fine level's points, then applies an MLP.

    The MLP sees `[features, interpolated]`, with a linear map, norm and activation for each width.

    Args:
        in_channels: width of the coarse features.
        skip_channels: width of the fine level's own features, which may be 0.
        channels: the MLP's widths.
        k: coarse points to interpolate from, as in `interpolate`.
        power: of the inverse distance that weights them.
        norm: as in `EdgeConv`.
        activation: likewise.
    """

    def __init__(
        self,
        in_channels: int,
        skip_channels: int,
        channels: Sequence[int],
        *,
        k: int = 3,
        power: float = 1.0,
        norm: Norm = "batch_norm",
        activation: Activation = "relu",
    ) -> None:
        super().__init__()
        self.in_channels = as_count("in_channels", in_channels, 1)
        self.skip_channels = as_count("skip_channels", skip_channels)
        self.k = as_count("k", k, 1)
        self.power = as_number("power", power, 0)
        self.mlp = shared_mlp(skip_channels + in_channels, channels, activation, norm)
        self.out_channels = channels[-1]

    def forward(
        self,
        points: Tensor,
        features: Tensor | None,
        coarse_points: Tensor,
        coarse_features: Tensor,
        *,
        lengths: Tensor | None = None,
        coarse_lengths: Tensor | None = None,
        offsets: Tensor | None = None,
        coarse_offsets: Tensor | None = None,
    ) -> Tensor:
        """A fine level of N points and a coarse one of M give `(B, N, channels[-1])`.

        Packed levels, with both their offsets, give `(P, channels[-1])`. With `lengths`, padding
        gives 0, and the call waits for the device once.
        """
        check_same_layout(points, coarse_points, offsets, coarse_offsets)
        check_features("features", features, points, self.skip_channels)
        check_features("coarse_features", coarse_features, coarse_points, self.in_channels)
        weight = first_weight(self.mlp)
        check_like_weight("coarse_features", coarse_features, weight)
        joined = interpolate(
            points,
            coarse_points,
            coarse_features,
            self.k,
            power=self.power,
            query_lengths=lengths,
            lengths=coarse_lengths,
            query_offsets=offsets,
            offsets=coarse_offsets,
        )
        if joined.dtype != coarse_features.dtype:  # Wider coordinates have promoted it.
            joined = joined.to((coarse_features if weight is None else weight).dtype)
        if features is not None:
            check_like_weight("features", features, weight)
            joined = torch.cat([features, joined], dim=-1)
        if lengths is None:
            return self.mlp(joined)
        packing = Packing(lengths, points)
        return packing.unpack(self.mlp(packing.pack(joined)))

    def extra_repr(self) -> str:
        return f"k={self.k}, power={self.power}"
