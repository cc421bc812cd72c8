"""The downsampling stage of PointNet++ and PointNeXt."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from layerzoo.nn import _fused_norm
from layerzoo.nn._checks import check_features, check_like_weight, check_points
from layerzoo.nn._shared_mlp import compute_dtype, shared_mlp
from layerzoo.ops import ball_query, farthest_point_sample, gather_neighbors
from layerzoo.ops._checks import as_count, as_positive, wide_type


class SetAbstraction(torch.nn.Module):
    """Samples centres, groups the ball around each, and takes the max of an MLP over each group.

    The MLP sees `[p_j - p_i, f_j]` and has a linear map, BatchNorm and ReLU for each width. A ball
    takes its first `k` points; with fewer it repeats the first, as the published networks do. The
    layer can't be differentiated twice.

    Args:
        in_channels: width of the input features, which may be 0.
        channels: the MLP's widths.
        stride: `ceil(N / stride)` centres are chosen by farthest point sampling.
        radius: of a ball. With None, the whole cloud is one group around the origin.
        k: points in a group.
        normalize_offsets: divide `p_j - p_i` by the radius.
        residual: add a linear map of the centre's own features before the last ReLU.
    """

    def __init__(
        self,
        in_channels: int,
        channels: Sequence[int],
        *,
        stride: int = 1,
        radius: float | None = None,
        k: int = 32,
        normalize_offsets: bool = False,
        residual: bool = False,
    ) -> None:
        super().__init__()
        self.in_channels = as_count("in_channels", in_channels)
        self.stride = as_count("stride", stride, 1)
        self.k = as_count("k", k, 1)
        if radius is None and (stride > 1 or normalize_offsets or residual):
            raise ValueError("stride, normalize_offsets and residual need a radius, got None")
        if residual and in_channels == 0:
            raise ValueError("residual needs input features, got in_channels=0")
        self.radius = None if radius is None else as_positive("radius", radius)
        self.normalize_offsets = normalize_offsets
        self.mlp = shared_mlp(3 + in_channels, channels, last_slope=1.0 if residual else 0.0)
        self.out_channels = channels[-1]
        self.skip = torch.nn.Linear(in_channels, self.out_channels) if residual else None

    def forward(
        self, points: Tensor, features: Tensor | None = None, *, sampled: bool = False
    ) -> tuple[Tensor, Tensor]:
        """`(B, N, 3)`, `(B, N, in_channels)` to centres `(B, M, 3)` and `(B, M, channels[-1])`.

        `sampled` says that `points` are in the order of a farthest point sampling, as the centres
        of an earlier stage are. Sampling them again would give their first M, so it is skipped.
        """
        check_points(points)
        check_features("features", features, points, self.in_channels)
        if self.radius is None:
            centers = points.new_zeros(points.shape[0], 1, 3)
            return centers, self._pool(features, None, points.unsqueeze(1))

        count = (points.shape[1] + self.stride - 1) // self.stride
        chosen = None if sampled or self.stride == 1 else farthest_point_sample(points, count)

        def at_centers(values: Tensor) -> Tensor:
            return (
                values[:, :count].contiguous()
                if chosen is None
                else gather_neighbors(values, chosen)
            )

        centers = at_centers(points)
        index = ball_query(centers.detach(), points.detach(), self.radius, self.k).index
        index = torch.maximum(index, index[..., :1])  # hits are in index order, and empty is -1
        members = gather_neighbors(points, index).to(wide_type(points.dtype))
        pooled = self._pool(features, index, members - centers.unsqueeze(2))
        if self.skip is not None and features is not None:
            pooled = torch.relu(pooled + self.skip(at_centers(features)))
        return centers, pooled

    def _pool(self, features: Tensor | None, index: Tensor | None, offsets: Tensor) -> Tensor:
        layers: Any = self.mlp  # of LinearNorm, which Sequential's type can't say
        first, *rest = layers
        # The features' share of the first linear map runs once a point, before they are gathered.
        offset_weight, feature_weight = first.linear.weight.split([3, self.in_channels], dim=1)
        if self.normalize_offsets:
            offset_weight = offset_weight / self.radius
        if features is not None and self.in_channels > 0:
            check_like_weight("features", features, feature_weight)
            projected = torch.nn.functional.linear(features, feature_weight)
        else:
            shape = offsets.shape[0], 0, offset_weight.shape[0]
            projected, index = offsets.new_empty(shape, dtype=compute_dtype(offset_weight)), None
        hidden = _fused_norm.activate_groups(
            projected, index, offsets, offset_weight, first.norm, first.slope
        )
        if not rest:
            return hidden.max(dim=2).values
        for layer in rest[:-1]:
            hidden = layer(hidden)
        return rest[-1].max_pool(hidden)

    def extra_repr(self) -> str:
        if self.radius is None:
            return "radius=None"
        return (
            f"stride={self.stride}, radius={self.radius}, k={self.k}, "
            f"normalize_offsets={self.normalize_offsets}"
        )
