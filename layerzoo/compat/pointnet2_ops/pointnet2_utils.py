"""The functions and groupers of `pointnet2_ops.pointnet2_utils`."""

import math

import torch
from torch import Tensor, nn

from layerzoo import ops
from layerzoo.ops._checks import (
    as_count,
    as_radius,
    check_floats,
    check_indices,
    check_same_device,
    promote,
    wide_type,
)
from layerzoo.ops.channel_sum import sum_channels
from layerzoo.ops.search_int32 import search_int32


def furthest_point_sample(xyz: Tensor, npoint: int) -> Tensor:
    """(B, N, 3) to int32 (B, npoint), from point 0 on. A cloud that runs out repeats index 0."""
    return ops.farthest_point_sample(xyz, npoint).int().clamp_(min=0)


def gather_operation(features: Tensor, idx: Tensor) -> Tensor:
    """(B, C, N) and (B, M) to (B, C, M)."""
    check_floats("features", features, "B", "C", "N")
    check_indices("idx", idx, features.shape[0], "M")
    check_same_device(features=features, idx=idx)
    return sum_channels(features, idx.unsqueeze(2), None)


def grouping_operation(features: Tensor, idx: Tensor) -> Tensor:
    """(B, C, N) and (B, M, K) to (B, C, M, K)."""
    check_floats("features", features, "B", "C", "N")
    check_indices("idx", idx, features.shape[0], "M", "K")
    nothing = features.new_empty(features.shape[0], 0, features.shape[2])
    filled = ops.neighbor_fill(features, nothing, nothing, idx + 1)[0]
    return filled.view(*features.shape[:2], *idx.shape[1:])


def ball_query(radius: float, nsample: int, xyz: Tensor, new_xyz: Tensor) -> Tensor:
    """The first points of `xyz` inside each ball around `new_xyz`, as int32 (B, M, nsample).

    Spare slots repeat the first hit, and an empty ball is all zeros.
    """
    options = as_radius(radius), as_count("nsample", nsample)
    return search_int32(new_xyz, xyz, *options, by_index=True)[2]


def three_nn(unknown: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
    """Euclidean distances to the three nearest `known` points, and their int32 indices.

    Both are (B, n, 3), and carry no gradient. Spare slots are inf with index 0.
    """
    return search_int32(unknown, known, math.inf, 3, by_index=False, root=True)[1:]


def three_interpolate(features: Tensor, idx: Tensor, weight: Tensor) -> Tensor:
    """Sums (B, C, m) features at `idx` with `weight`, both (B, n, 3), to (B, C, n)."""
    check_floats("features", features, "B", "C", "m")
    check_indices("idx", idx, features.shape[0], "n", "K")
    check_floats("weight", weight, *idx.shape)
    check_same_device(features=features, idx=idx, weight=weight)
    features, weight = promote(features, weight)
    return sum_channels(features, idx, weight.to(wide_type(weight.dtype)))


class QueryAndGroup(nn.Module):
    """Groups the ball around each centre: offsets from the centre first, then the features."""

    def __init__(self, radius: float, nsample: int, use_xyz: bool = True) -> None:
        super().__init__()
        self.radius, self.nsample, self.use_xyz = radius, nsample, use_xyz

    def forward(self, xyz: Tensor, new_xyz: Tensor, features: Tensor | None = None) -> Tensor:
        """(B, N, 3), (B, M, 3) and (B, C, N) to (B, 3 + C, M, nsample)."""
        idx = ball_query(self.radius, self.nsample, xyz, new_xyz)
        if not self.use_xyz:
            if features is None:
                raise ValueError("features are needed with use_xyz=False")
            check_floats("features", features, xyz.shape[0], "C", xyz.shape[1])
            return grouping_operation(features, idx)
        # Joined before they are grouped, while they are nsample times smaller.
        grouped = grouping_operation(_coordinates_first(xyz, features), idx)
        grouped[:, : xyz.shape[2]] -= new_xyz.transpose(1, 2).unsqueeze(3)
        return grouped


class GroupAll(nn.Module):
    """Makes the whole cloud one group, with absolute coordinates."""

    def __init__(self, use_xyz: bool = True) -> None:
        super().__init__()
        self.use_xyz = use_xyz

    def forward(
        self, xyz: Tensor, new_xyz: Tensor | None, features: Tensor | None = None
    ) -> Tensor:
        """(B, N, 3) and (B, C, N) to (B, 3 + C, 1, N). There is no centre, so no `new_xyz`."""
        if features is None or self.use_xyz:
            features = _coordinates_first(xyz, features)
        return features.unsqueeze(2)


def _coordinates_first(xyz: Tensor, features: Tensor | None) -> Tensor:
    check_floats("xyz", xyz, "B", "N", "D")
    if features is None:
        return xyz.transpose(1, 2)
    check_floats("features", features, xyz.shape[0], "C", xyz.shape[1])
    return torch.cat([xyz.transpose(1, 2), features], dim=1)
