"""The max of an MLP over groups of points: a set abstraction, once its balls are found.

Groups are `(features, points, centers, found, chosen)`, with the balls as `ball_query` gives them
and the rows that the centres are. Without `chosen` those are each cloud's first, and without
`centers` and `found` each cloud is one group around the origin.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from layerzoo.nn import _eager, _fused_norm
from layerzoo.nn._checks import check_like_weight, first_weight
from layerzoo.nn._fusing import is_stock
from layerzoo.nn._shared_mlp import Mlp, compute_dtype, fused_unit
from layerzoo.nn._units import Unit, slope_of, weight_and_bias
from layerzoo.ops import gather_neighbors
from layerzoo.ops._checks import wide_type

_LONGEST_WITH_SKIP = 64  # a longer group is pooled in pieces


def pool(groups: Sequence[Tensor], scale: float, mlp: Any, skip: Any, activation: Any) -> Tensor:
    """(B, M, C). Offsets are multiplied by `scale`, and `activation` follows the `skip`, if any."""
    features, points = groups[:2]
    units = _units(mlp, skip, activation)
    weight = units[0].weight if units else first_weight(mlp)
    if features.shape[2] > 0:
        check_like_weight("features", features, weight)
    if units is None:
        return _call_modules(groups, scale, mlp, skip, activation)
    dtype, has_skip = compute_dtype(units[0].weight), skip is not None
    options = torch.are_deterministic_algorithms_enabled(), scale, has_skip
    job = _eager.Job(groups, units, dtype, dtype, options)
    rows = groups[3].shape if len(groups) > 2 else points.shape[:2]
    if (
        not _eager.takes_points(points, dtype)
        or len(units) < 2 + has_skip
        or (has_skip and (rows[2] > _LONGEST_WITH_SKIP or units[-2].slope != 1))
    ):
        return _compose(job)
    return _eager.run(_SET_ABSTRACTION, job, rows)


def leading(values: Tensor, count: int) -> Tensor:
    """The first `count` rows of each cloud, contiguous."""
    if torch.compiler.is_exporting():  # A trace of the view would rule out B = 1.
        return values.index_select(1, torch.arange(count, device=values.device))
    return values[:, :count].contiguous()


def _units(mlp: Any, skip: Any, activation: Any) -> list[Unit] | None:
    """The skip comes last, with the slope of the activation after the sum."""
    if not is_stock(mlp, Mlp):
        return None
    units: list[Any] = [fused_unit(module) for module in mlp]
    if skip is not None:
        slope = slope_of(activation)
        is_fused = slope is not None and is_stock(skip, nn.Linear)
        units.append(Unit(*weight_and_bias(skip), None, slope or 0.0) if is_fused else None)
    return units if all(units) else None


def _members(groups: Sequence[Tensor]) -> tuple[Tensor | None, Tensor]:
    """Their index, which is None for whole clouds, and their (B, M, K, 3) offsets."""
    if len(groups) == 2:
        return None, groups[1].unsqueeze(1)
    points, centers, found = groups[1:4]
    index = torch.maximum(found, found[..., :1])  # hits are in index order, and empty is -1
    members = gather_neighbors(points, index).to(wide_type(points.dtype))
    return index, members - centers.unsqueeze(2)


def _of_centers(groups: Sequence[Tensor]) -> Tensor:
    if len(groups) > 4:
        return gather_neighbors(groups[0], groups[4])
    return leading(groups[0], groups[2].shape[1])


def _call_modules(
    groups: Sequence[Tensor], scale: float, mlp: Any, skip: Any, activation: Any
) -> Tensor:
    features, (index, offsets) = groups[0], _members(groups)
    weight = next(mlp.parameters(), features)
    joined = (offsets * scale).to(weight.dtype)
    if features.shape[2] > 0:
        members = features.unsqueeze(1) if index is None else gather_neighbors(features, index)
        joined = torch.cat([joined, members], dim=3)
    pooled = mlp(joined).max(dim=2).values
    return pooled if skip is None else activation(pooled + skip(_of_centers(groups)))


def _compose(job: _eager.Job) -> Tensor:
    features, dtype, (_, scale, has_skip) = job.inputs[0], job.dtype, job.options
    first, *rest = job.units[:-1] if has_skip else job.units
    index, offsets = _members(job.inputs)
    # The features' share of the first linear map runs once a point, before they are gathered.
    offset_weight, feature_weight = first.weight.split([3, features.shape[2]], dim=1)
    if features.shape[2] > 0:
        projected = _fused_norm.linear(features, Unit(feature_weight), dtype)
    else:
        shape = offsets.shape[0], 0, offset_weight.shape[0]
        projected, index = offsets.new_empty(shape, dtype=dtype), None
    if scale != 1:
        offset_weight = offset_weight * scale
    hidden = _fused_norm.activate_groups(projected, index, offsets, offset_weight, first)
    for unit in rest[:-1]:
        hidden = _fused_norm.activate(_fused_norm.linear(hidden, unit, dtype), unit)
    pooled = _fused_norm.pool(hidden, rest[-1], dtype) if rest else hidden.max(dim=2).values
    if not has_skip:
        return pooled
    skip = job.units[-1]
    return F.leaky_relu(
        pooled + _fused_norm.linear(_of_centers(job.inputs), skip, dtype), skip.slope
    )


_SET_ABSTRACTION = _eager.Layer(3, _compose)
