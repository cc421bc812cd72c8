"""The modules of `pointnet2_ops.pointnet2_modules`, with the same `state_dict` keys."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from layerzoo import ops
from layerzoo.compat.pointnet2_ops.pointnet2_utils import (
    GroupAll,
    QueryAndGroup,
    furthest_point_sample,
    three_interpolate,
    three_nn,
)
from layerzoo.ops._checks import as_list, check_floats


def build_shared_mlp(mlp_spec: Sequence[int], bn: bool = True) -> nn.Sequential:
    """A 1×1 Conv2d, a BatchNorm2d if `bn`, and a ReLU between each two widths."""
    layers: list[nn.Module] = []
    for width_in, width_out in pairwise(mlp_spec):
        layers.append(nn.Conv2d(width_in, width_out, 1, bias=not bn))
        if bn:
            layers.append(nn.BatchNorm2d(width_out))
        layers.append(nn.ReLU(inplace=True))
    return nn.Sequential(*layers)


class PointnetSAModuleMSG(nn.Module):
    """Set abstraction at several scales. `npoint=None` pools the whole cloud."""

    def __init__(
        self,
        npoint: int | None,
        radii: Sequence[float | None],
        nsamples: Sequence[int | None],
        mlps: Sequence[Sequence[int]],
        bn: bool = True,
        use_xyz: bool = True,
    ) -> None:
        super().__init__()
        if not len(radii) == len(nsamples) == len(mlps):
            raise ValueError(
                "radii, nsamples and mlps must be equally long, "
                f"got {len(radii)}, {len(nsamples)} and {len(mlps)}"
            )
        self.npoint = npoint
        self.groupers, self.mlps = nn.ModuleList(), nn.ModuleList()
        for radius, nsample, mlp in zip(radii, nsamples, mlps, strict=True):
            first, *rest = as_list("each mlp", mlp)
            if npoint is None:
                self.groupers.append(GroupAll(use_xyz))
            elif radius is None or nsample is None:
                raise ValueError("a radius and an nsample are needed unless npoint is None")
            else:
                self.groupers.append(QueryAndGroup(radius, nsample, use_xyz))
            self.mlps.append(build_shared_mlp([first + 3 * use_xyz, *rest], bn))

    def forward(self, xyz: Tensor, features: Tensor | None) -> tuple[Tensor | None, Tensor]:
        """(B, N, 3) and (B, C, N) to the centres (B, npoint, 3) and their (B, C', npoint)."""
        new_xyz = None
        if self.npoint is not None:
            new_xyz = ops.gather_neighbors(xyz, furthest_point_sample(xyz, self.npoint))
        pooled = [
            mlp(grouper(xyz, new_xyz, features)).max(dim=3).values
            for grouper, mlp in zip(self.groupers, self.mlps, strict=True)
        ]
        return new_xyz, torch.cat(pooled, dim=1)


class PointnetSAModule(PointnetSAModuleMSG):
    """Set abstraction at one scale."""

    def __init__(
        self,
        mlp: Sequence[int],
        npoint: int | None = None,
        radius: float | None = None,
        nsample: int | None = None,
        bn: bool = True,
        use_xyz: bool = True,
    ) -> None:
        super().__init__(npoint, [radius], [nsample], [mlp], bn, use_xyz)


class PointnetFPModule(nn.Module):
    """Feature propagation: the interpolated channels, then the skip channels, through an MLP."""

    def __init__(self, mlp: Sequence[int], bn: bool = True) -> None:
        super().__init__()
        self.mlp = build_shared_mlp(mlp, bn)

    def forward(
        self,
        unknown: Tensor,
        known: Tensor | None,
        unknow_feats: Tensor | None,
        known_feats: Tensor,
    ) -> Tensor:
        """(B, n, 3), (B, m, 3), (B, C1, n) and (B, C2, m) to (B, C', n)."""
        if known is None:
            features = known_feats.expand(-1, -1, unknown.shape[1])
        else:
            distance, idx = three_nn(unknown, known)
            check_floats("known_feats", known_feats, known.shape[0], "C", known.shape[1])
            closeness = (distance + 1e-8).reciprocal()
            features = three_interpolate(known_feats, idx, closeness / closeness.sum(2, True))
            # The weights of half-precision clouds are float32, which must not widen the result.
            features = features.to(torch.promote_types(known_feats.dtype, known.dtype))
        if unknow_feats is not None:
            features = torch.cat([features, unknow_feats], dim=1)
        return self.mlp(features.unsqueeze(3)).squeeze(3)
