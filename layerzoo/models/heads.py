"""The head for each task, and the poolings that reduce an encoder's levels to one vector."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from layerzoo.models.base import Level
from layerzoo.models.point_decoder import PointDecoder
from layerzoo.nn import SetAbstraction
from layerzoo.nn._shared_mlp import LinearNorm
from layerzoo.ops._checks import as_count, as_counts, as_number, check_choice

TASKS = ("classification", "segmentation", "reconstruction")


class JoinedPool(nn.Module):
    """Joins levels of one resolution, lifts them to `width`, and takes their max and mean.

    Unless `fused`, it needs no compiled kernel and can be differentiated twice.
    """

    def __init__(
        self, channels: Sequence[int], width: int, negative_slope: float = 0.0, *, fused: bool
    ) -> None:
        super().__init__()
        self.lift = LinearNorm(sum(channels), as_count("embedding", width, 1), negative_slope)
        self.fused = fused
        self.out_channels = 2 * width

    def forward(self, levels: list[Level]) -> Tensor:
        joined = torch.cat([level.features for level in levels], dim=2)
        if self.fused:
            return self.lift.max_mean_pool(joined)
        lifted = self.lift.linear(joined)
        rows = F.leaky_relu(self.lift.norm(lifted.flatten(0, 1)), self.lift.slope).view_as(lifted)
        return torch.cat([rows.max(1).values, rows.mean(1)], dim=1)


class CoarsestPool(nn.Module):
    """The global stage of PointNet++: the max of an MLP over the coarsest level."""

    def __init__(self, channels: Sequence[int], widths: Sequence[int]) -> None:
        super().__init__()
        self.stage = SetAbstraction(channels[-1], as_counts("global_widths", widths))
        self.out_channels = widths[-1]

    def forward(self, levels: list[Level]) -> Tensor:
        return self.stage(levels[-1].points, levels[-1].features)[1].squeeze(1)


def classifier(
    widths: Sequence[int],
    num_classes: int,
    *,
    dropout: float,
    negative_slope: float = 0.0,
    biased: Collection[int] = (),
) -> nn.Sequential:
    """An MLP from `widths[0]` channels, with BatchNorm and dropout after each hidden layer.

    BatchNorm cancels a bias, so only the hidden layers numbered in `biased` have one.
    """
    layers: list[nn.Module] = []
    for number, (before, after) in enumerate(pairwise(widths)):
        layers += [
            nn.Linear(before, after, bias=number in biased),
            nn.BatchNorm1d(after),
            nn.LeakyReLU(negative_slope),
            nn.Dropout(dropout),
        ]
    return nn.Sequential(*layers, nn.Linear(widths[-1], num_classes))


def task_head(
    task: str,
    num_classes: int,
    num_points: int,
    *,
    per_point: Callable[..., nn.Module],
    pool: Callable[[], JoinedPool | CoarsestPool],
    hidden: Sequence[int],
    dropout: float,
    **options: Any,
) -> nn.Module:
    """Segmentation gets `per_point(num_classes, dropout=)`; other tasks start from `pool()`.

    `hidden` and `options` describe the `classifier`.
    """
    check_choice("task", task, TASKS)
    dropout = as_number("dropout", dropout, 0, 1)
    if task == "segmentation":
        return per_point(as_count("num_classes", num_classes, 1), dropout=dropout)
    pooling = pool()
    if task == "reconstruction":
        decoder = PointDecoder(pooling.out_channels, num_points)
        return nn.Sequential(OrderedDict(pool=pooling, output=decoder))
    widths = [pooling.out_channels, *hidden]
    output = classifier(widths, as_count("num_classes", num_classes, 1), dropout=dropout, **options)
    return nn.Sequential(OrderedDict(pool=pooling, output=output))
