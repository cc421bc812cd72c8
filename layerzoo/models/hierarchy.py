"""What PointNet++ and PointNeXt share: a chain of set abstractions, and the heads over it."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from layerzoo.models.base import Levels, level_of
from layerzoo.models.heads import CoarsestPool, task_head
from layerzoo.models.segmentation import PropagationDecoder
from layerzoo.nn._ragged import totals_after


def abstract(
    stages: Iterable[Any], points: Tensor, features: Tensor | None, offsets: Tensor | None
) -> Levels:
    """The level after each stage. Only the first stage that drops points has to sample."""
    levels: Levels = []
    sampled = False
    totals = [] if offsets is None else totals_after(offsets, [stage.stride for stage in stages])
    for number, stage in enumerate(stages):
        if offsets is None:
            points, pooled = stage(points, features, sampled=sampled)
        else:
            options = {"sampled": sampled, "offsets": offsets, "total": totals[number]}
            points, pooled, offsets = stage(points, features, **options)
        features, sampled = pooled, sampled or stage.stride > 1
        levels.append(level_of(points, pooled, offsets))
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
