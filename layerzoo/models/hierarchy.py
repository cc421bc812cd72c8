"""What PointNet++ and PointNeXt share: a chain of set abstractions, and the heads over it."""

from collections.abc import Iterable, Sequence
from functools import partial

from torch import Tensor, nn

from layerzoo.models.base import Level
from layerzoo.models.heads import CoarsestPool, task_head
from layerzoo.models.segmentation import PropagationDecoder
from layerzoo.nn import SetAbstraction


def abstract(stages: Iterable[nn.Module], points: Tensor, features: Tensor | None) -> list[Level]:
    """The level after each stage. Only the first stage that drops points has to sample."""
    levels, sampled = [], False
    for stage in stages:
        assert isinstance(stage, SetAbstraction)
        points, pooled = stage(points, features, sampled=sampled)
        features, sampled = pooled, sampled or stage.stride > 1
        levels.append(Level(points, pooled))
    return levels


def hierarchy_head(
    task: str,
    num_classes: int,
    num_points: int,
    channels: Sequence[int],
    global_widths: Sequence[int],
    dropout: float,
) -> nn.Module:
    return task_head(
        task,
        num_classes,
        num_points,
        per_point=partial(PropagationDecoder, channels),
        pool=partial(CoarsestPool, channels, global_widths),
        hidden=(512, 256),
        dropout=dropout,
    )
