"""The upsampling stage of PointNet++ and PointNeXt."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from layerzoo.nn._checks import check_features, check_like_weight
from layerzoo.nn._shared_mlp import shared_mlp
from layerzoo.ops import interpolate
from layerzoo.ops._checks import as_count, as_number, check_floats


class FeaturePropagation(torch.nn.Module):
    """Interpolates a coarse level's features at a fine level's points, then applies an MLP.

    The MLP sees `[features, interpolated]` and has a linear map, BatchNorm and ReLU for each width.
    The layer can't be differentiated twice.

    Args:
        in_channels: width of the coarse features.
        skip_channels: width of the fine level's own features, which may be 0.
        channels: the MLP's widths.
        k: coarse points to interpolate from, as in `interpolate`.
        power: of the inverse distance that weights them.
    """

    def __init__(
        self,
        in_channels: int,
        skip_channels: int,
        channels: Sequence[int],
        *,
        k: int = 3,
        power: float = 1.0,
    ) -> None:
        super().__init__()
        self.in_channels = as_count("in_channels", in_channels, 1)
        self.skip_channels = as_count("skip_channels", skip_channels)
        self.k = as_count("k", k, 1)
        self.power = as_number("power", power, 0)
        self.mlp = shared_mlp(skip_channels + in_channels, channels)
        self.out_channels = channels[-1]

    def forward(
        self,
        points: Tensor,
        features: Tensor | None,
        coarse_points: Tensor,
        coarse_features: Tensor,
    ) -> Tensor:
        """A fine level of N points and a coarse one of M give `(B, N, channels[-1])`."""
        check_floats("points", points, "B", "N", 3)
        check_floats("coarse_points", coarse_points, points.shape[0], "M", 3)
        check_features("features", features, points, self.skip_channels)
        check_features("coarse_features", coarse_features, coarse_points, self.in_channels)
        first: Any = self.mlp[0]
        weight = first.linear.weight
        check_like_weight("coarse_features", coarse_features, weight)
        joined = interpolate(points, coarse_points, coarse_features, self.k, power=self.power)
        if joined.dtype != coarse_features.dtype:  # Wider coordinates have promoted it.
            joined = joined.to(weight.dtype)
        if features is not None:
            check_like_weight("features", features, weight)
            joined = torch.cat([features, joined], dim=-1)
        return self.mlp(joined)

    def extra_repr(self) -> str:
        return f"k={self.k}, power={self.power}"
