"""Heads that give logits for each point, (B, N, classes) or packed (P, classes)."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from layerzoo.models.base import Levels, PackedLevel
from layerzoo.nn import FeaturePropagation
from layerzoo.nn._shared_mlp import LinearNorm, Mlp, max_pool
from layerzoo.ops import gather_neighbors, reduce_segments


class PropagationDecoder(nn.Module):
    """Carries features from the coarsest level back to the finest, joining each on the way.

    `channels` are the encoder's widths, finest first. A level is decoded to its own width, or to
    `min_width` if that is more.
    """

    is_per_point = True

    def __init__(
        self,
        channels: Sequence[int],
        num_classes: int,
        *,
        min_width: int = 64,
        dropout: float = 0.3,
    ) -> None:
        super().__init__()
        widths = [*(max(width, min_width) for width in channels[:-1]), channels[-1]]
        self.stages = nn.ModuleList(
            FeaturePropagation(coarse, skip, (fine, fine))
            for skip, (fine, coarse) in zip(channels, pairwise(widths), strict=False)
        )
        self.classifier = nn.Sequential(nn.Dropout(dropout), nn.Linear(widths[0], num_classes))

    def forward(self, levels: Levels) -> Tensor:
        features = levels[-1].features
        for number in reversed(range(len(self.stages))):
            fine, coarse = levels[number], levels[number + 1]
            stage: Any = self.stages[number]
            if isinstance(fine, PackedLevel) and isinstance(coarse, PackedLevel):
                bounds = {"offsets": fine.offsets, "coarse_offsets": coarse.offsets}
                drops_points = fine.offsets is not coarse.offsets
            else:
                bounds, drops_points = {}, fine.points.shape != coarse.points.shape
            if not drops_points:
                features = stage.mlp(torch.cat([fine.features, features], dim=-1))
            else:
                features = stage(fine.points, fine.features, coarse.points, features, **bounds)
        return self.classifier(features)


class PerPointHead(nn.Module):
    """For encoders that keep every point: an MLP on the levels' features and their maximum."""

    is_per_point = True

    def __init__(
        self, channels: Sequence[int], num_classes: int, *, width: int = 128, dropout: float = 0.3
    ) -> None:
        super().__init__()
        self.local = LinearNorm(sum(channels), width)
        self.context = LinearNorm(width, width)
        self.classifier = Mlp(
            LinearNorm(2 * width, width), nn.Dropout(dropout), nn.Linear(width, num_classes)
        )

    def forward(self, levels: Levels) -> Tensor:
        local = self.local(torch.cat([level.features for level in levels], dim=-1))
        if isinstance(levels[0], PackedLevel):
            offsets = levels[0].offsets
            rows = torch.arange(local.shape[0], device=local.device, dtype=offsets.dtype)
            clouds = torch.searchsorted(offsets.contiguous(), rows, right=True) - 1
            context = gather_neighbors(reduce_segments(self.context(local), offsets), clouds)
        else:
            context = max_pool(self.context, local)[:, None].expand_as(local)
        return self.classifier(torch.cat([local, context], dim=-1))
