"""The head for each task, and the poolings that reduce an encoder's levels to one vector."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from layerzoo.models.base import Levels, PackedLevel
from layerzoo.models.point_decoder import PointDecoder
from layerzoo.nn import SetAbstraction
from layerzoo.nn._shared_mlp import LinearNorm, Mlp, max_pool
from layerzoo.ops import reduce_segments
from layerzoo.ops._checks import as_count, as_counts, as_number, check_choice

TASKS = ("classification", "segmentation", "reconstruction")


class JoinedPool(nn.Module):
    """Joins levels of one resolution, lifts them to `width`, and takes their max and mean."""

    def __init__(self, channels: Sequence[int], width: int, negative_slope: float = 0.0) -> None:
        super().__init__()
        activation = nn.LeakyReLU(negative_slope)
        self.lift = LinearNorm(sum(channels), as_count("embedding", width, 1), activation)
        self.out_channels = 2 * width

    def forward(self, levels: Levels) -> Tensor:
        joined, lift = torch.cat([level.features for level in levels], dim=-1), self.lift
        if not isinstance(levels[0], PackedLevel):
            return max_pool(lift, joined, with_mean=True)
        rows, offsets = lift(joined), levels[0].offsets
        return torch.cat([reduce_segments(rows, offsets, how) for how in ("max", "mean")], dim=1)


class CoarsestPool(nn.Module):
    """The global stage of PointNet++: the max of an MLP over the coarsest level."""

    def __init__(self, channels: Sequence[int], widths: Sequence[int]) -> None:
        super().__init__()
        self.stage = SetAbstraction(channels[-1], as_counts("global_widths", widths))
        self.out_channels = widths[-1]

    def forward(self, levels: Levels) -> Tensor:
        level = levels[-1]
        if isinstance(level, PackedLevel):
            return self.stage(level.points, level.features, offsets=level.offsets)[1]
        return self.stage(level.points, level.features)[1].squeeze(1)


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
    return Mlp(*layers, nn.Linear(widths[-1], num_classes))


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
