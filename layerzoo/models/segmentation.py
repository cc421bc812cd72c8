"""Heads that give logits for each point, (B, N, classes)."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from layerzoo.models.base import Level
from layerzoo.nn import FeaturePropagation
from layerzoo.nn._shared_mlp import LinearNorm


class PropagationDecoder(nn.Module):
    """Carries features from the coarsest level back to the finest, joining each on the way.

    `channels` are the encoder's widths, finest first. A level is decoded to its own width, or to
    `min_width` if that is more.
    """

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

    def forward(self, levels: Sequence[Level]) -> Tensor:
        features = levels[-1].features
        for number in reversed(range(len(self.stages))):
            fine, coarse = levels[number], levels[number + 1]
            stage = self.stages[number]
            assert isinstance(stage, FeaturePropagation)
            if fine.points.shape == coarse.points.shape:  # no point was dropped in between
                features = stage.mlp(torch.cat([fine.features, features], dim=-1))
            else:
                features = stage(fine.points, fine.features, coarse.points, features)
        return self.classifier(features)


class PerPointHead(nn.Module):
    """For encoders that keep every point: an MLP on the levels' features and their maximum."""

    def __init__(
        self, channels: Sequence[int], num_classes: int, *, width: int = 128, dropout: float = 0.3
    ) -> None:
        super().__init__()
        self.local = LinearNorm(sum(channels), width)
        self.context = LinearNorm(width, width)
        self.classifier = nn.Sequential(
            LinearNorm(2 * width, width), nn.Dropout(dropout), nn.Linear(width, num_classes)
        )

    def forward(self, levels: Sequence[Level]) -> Tensor:
        local = self.local(torch.cat([level.features for level in levels], dim=-1))
        context = self.context.max_pool(local)[:, None].expand_as(local)
        return self.classifier(torch.cat([local, context], dim=-1))
