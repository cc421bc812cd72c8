"""The downsampling stage of PointNet++ and PointNeXt."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from layerzoo.nn import _grouped_mlp
from layerzoo.nn._checks import check_features, check_points
from layerzoo.nn._choices import Activation, Norm, build_activation
from layerzoo.nn._ragged import Packing, kept_of, leading_rows, offsets_of, place_rows, totals_after
from layerzoo.nn._shared_mlp import shared_mlp
from layerzoo.ops import ball_query, farthest_point_sample, gather_neighbors, reduce_segments
from layerzoo.ops._checks import as_count, as_positive


class SetAbstraction(torch.nn.Module):
    """Samples centres, groups the ball around each, and takes the max of an MLP over each group.

    The MLP sees `[p_j - p_i, f_j]` and has a linear map, norm and activation for each width. A ball
    takes its first `k` points; with fewer it repeats the first, as the published networks do.

    Args:
        in_channels: width of the input features, which may be 0.
        channels: the MLP's widths.
        stride: `ceil(N / stride)` centres are chosen by farthest point sampling.
        radius: of a ball. With None, the whole cloud is one group around the origin.
        k: points in a group.
        normalize_offsets: divide `p_j - p_i` by the radius.
        residual: add a linear map of the centre's own features before the last activation.
        norm: as in `EdgeConv`.
        activation: likewise.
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
        norm: Norm = "batch_norm",
        activation: Activation = "relu",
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
        self.mlp = shared_mlp(3 + in_channels, channels, activation, norm, not residual)
        self.out_channels = channels[-1]
        self.skip = torch.nn.Linear(in_channels, self.out_channels) if residual else None
        self.activation = build_activation(activation) if residual else None

    def forward(
        self,
        points: Tensor,
        features: Tensor | None = None,
        *,
        sampled: bool = False,
        lengths: Tensor | None = None,
        offsets: Tensor | None = None,
        total: int | None = None,
    ) -> tuple[Tensor, ...]:
        """`(B, N, 3)`, `(B, N, in_channels)` to centres `(B, M, 3)` and `(B, M, channels[-1])`.

        Packed points give packed centres. With `lengths` or `offsets`, those of the centres come
        third, and the call waits for the device to learn their number.

        Args:
            points: (B, N, 3), or packed (P, 3).
            features: (B, N, in_channels), or (P, in_channels).
            sampled: says that each cloud is in the order of a farthest point sampling, as the
                centres of an earlier stage are. Sampling again would give its first points.
            lengths: (B,), of a padded batch. The centres' padding is 0.
            offsets: (B + 1,), of a packed batch.
            total: the number of centres of a packed batch, which spares the wait.
        """
        check_points(points, lengths, offsets)
        check_features("features", features, points, self.in_channels)
        features = points[..., :0] if features is None else features
        if offsets is not None:
            return self._packed(points, features, sampled, offsets, total)
        if lengths is not None:
            return self._padded(points, features, sampled, lengths)
        if points.dim() == 2:
            centers, pooled = self._full(points[None], features[None], sampled)
            return centers.squeeze(0), pooled.squeeze(0)
        return self._full(points, features, sampled)

    def _full(self, points: Tensor, features: Tensor, sampled: bool) -> tuple[Tensor, Tensor]:
        if self.radius is None:
            return points.new_zeros(points.shape[0], 1, 3), self._pool(features, points)
        count = (points.shape[1] + self.stride - 1) // self.stride
        chosen: tuple[Tensor, ...]
        if self.stride == 1:
            centers, chosen = points, ()
        elif sampled:
            centers, chosen = _grouped_mlp.leading(points, count), ()
        else:
            rows = farthest_point_sample(points, count)
            centers, chosen = gather_neighbors(points, rows), (rows,)
        found = ball_query(_detached(centers), _detached(points), self.radius, self.k).index
        return centers, self._pool(features, points, centers, found, *chosen)

    def _packed(
        self, points: Tensor, features: Tensor, sampled: bool, offsets: Tensor, total: int | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        if self.radius is None:
            clouds = offsets.shape[0] - 1
            rows = self._pool(features.unsqueeze(1), points.unsqueeze(1)).squeeze(1)
            ends = torch.arange(clouds + 1, device=offsets.device, dtype=offsets.dtype)
            return points.new_zeros(clouds, 3), reduce_segments(rows, offsets), ends
        chosen: tuple[Tensor, ...]
        if self.stride == 1:
            centers, ends, chosen = points, offsets, ()
        else:
            counts = kept_of(offsets, self.stride)
            ends = offsets_of(counts).to(offsets.dtype)
            total = totals_after(offsets, [self.stride])[0] if total is None else total
            if sampled:
                rows = leading_rows(offsets, ends, total)
            else:
                rows = farthest_point_sample(points, counts, offsets=offsets, capacity=total)
            centers, chosen = gather_neighbors(points, rows), (rows,)
        bounds: Any = {"query_offsets": ends, "offsets": offsets}
        found = ball_query(centers.detach(), points.detach(), self.radius, self.k, **bounds).index
        as_one_cloud = (tensor[None] for tensor in (features, points, centers, found, *chosen))
        return centers, self._pool(*as_one_cloud).squeeze(0), ends

    def _padded(
        self, points: Tensor, features: Tensor, sampled: bool, lengths: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        packing = Packing(lengths, points)
        centers, pooled, ends = self._packed(
            packing.pack(points), packing.pack(features), sampled, packing.offsets, None
        )
        clouds = points.shape[0]
        most = 1 if self.radius is None else (points.shape[1] + self.stride - 1) // self.stride
        rows = leading_rows(torch.arange(clouds, device=ends.device) * most, ends, centers.shape[0])
        padded = [place_rows(packed, rows, (clouds, most)) for packed in (centers, pooled)]
        return padded[0], padded[1], ends.diff().to(lengths.dtype)

    def _pool(self, *groups: Tensor) -> Tensor:
        scale = 1 / self.radius if self.normalize_offsets and self.radius else 1.0
        return _grouped_mlp.pool(groups, scale, self.mlp, self.skip, self.activation)

    def extra_repr(self) -> str:
        if self.radius is None:
            return "radius=None"
        return (
            f"stride={self.stride}, radius={self.radius}, k={self.k}, "
            f"normalize_offsets={self.normalize_offsets}"
        )


def _detached(points: Tensor) -> Tensor:
    return points.detach() if points.requires_grad else points
