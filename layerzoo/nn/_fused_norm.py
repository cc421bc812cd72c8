"""A unit's BatchNorm and leaky ReLU, fused with what makes or pools their input."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layerzoo.nn import _statistics
from layerzoo.nn._units import Unit
from layerzoo.nn.batch_norm_act import fused_normalize
from layerzoo.ops import _batch_norm as steps
from layerzoo.ops._checks import wide_type


def linear(x: Tensor, unit: Unit, dtype: torch.dtype) -> Tensor:
    bias = None if unit.bias is None else unit.bias.to(dtype)
    return F.linear(x.to(dtype), unit.weight.to(dtype), bias)


def activate(y: Tensor, unit: Unit, counted: Tensor | None = None) -> Tensor:
    """Normalises `(..., C)` over its leading dimensions, then activates it."""
    refuse_single_row(unit.norm, y.shape[:-1])
    return fused_normalize(y, unit.norm, unit.slope, False, None, counted)


def activate_groups(
    x: Tensor, index: Tensor | None, offsets: Tensor, weight: Tensor, unit: Unit
) -> Tensor:
    """`activate(gather_neighbors(x, index) + offsets @ weight.T)`, without storing that sum.

    `offsets` is `(B, M, K, 3)`. An `x` of no rows adds nothing, and no `index` takes rows in order.
    """
    wide, shape = wide_type(x.dtype), offsets.shape[:-1]
    flat_index = None if index is None else index.flatten(1)
    rows = x, flat_index, offsets.flatten(1, 2).to(wide), weight.to(wide).contiguous()
    affine = _affine(unit.norm, x)
    arguments = _arguments(unit, affine, shape, lambda: steps.rows_moments(*rows))
    return steps.rows_apply(*rows, *arguments).unflatten(1, shape[1:])


def pool(x: Tensor, unit: Unit, dtype: torch.dtype, with_mean: bool = False) -> Tensor:
    """The max over dim -2 of the unit's result for `x`, joined with the mean if `with_mean`.

    Without the mean, the linear map's result is not stored, and is made anew for the gradient.
    """
    projection = None if with_mean else unit.weight.to(dtype)
    x = linear(x, unit, dtype) if with_mean else x.to(dtype)
    groups, affine = x.reshape(-1, *x.shape[-2:]), _affine(unit.norm, x)
    moments, best, slot = steps.pool_moments(groups, projection, affine[0])
    arguments = _arguments(unit, affine, x.shape[:-1], lambda: moments)
    largest, mean = steps.pool_apply(groups, projection, best, slot, with_mean, *arguments)
    # Long groups come back in pieces. A branch on their number would pin an exported program to it.
    pooled = largest.max(dim=1).values
    if with_mean:
        pooled = torch.cat([pooled, mean.sum(dim=1).to(x.dtype)], dim=-1)
    return pooled.view(*x.shape[:-2], pooled.shape[-1])


def pool_edges(uv: Tensor, index: Tensor, unit: Unit) -> Tensor:
    """Per point `i`, the max over its neighbours `j` of `activate(u[j] + v[i])`."""
    affine = _affine(unit.norm, uv)
    moments, *extremes = steps.edge_moments(uv, index, affine[0])
    arguments = _arguments(unit, affine, index.shape, lambda: moments)
    return steps.edge_apply(uv, index, *extremes, *arguments)


def refuse_single_row(norm: Any, rows: Sequence[int]) -> None:
    if (
        _statistics.uses_batch(norm)
        and all(size == 1 for size in rows)
        and not _statistics.process_group(norm)
    ):
        raise ValueError(
            "BatchNorm needs more than one value per channel in training, got one: "
            "use a larger batch, or call eval()"
        )


def _affine(norm: Any, x: Tensor) -> list[Tensor]:
    """As `tensors_of`, with a weight and a bias even if the norm has none."""
    wide = wide_type(x.dtype)
    weight, bias, *running = _statistics.tensors_of(norm, wide)
    weight = x.new_ones(norm.num_features, dtype=wide) if weight is None else weight
    return [weight, torch.zeros_like(weight) if bias is None else bias, *running]


def _arguments(
    unit: Unit, affine: list[Tensor], rows: Sequence[int], measure: Callable[[], Tensor]
) -> tuple[Any, ...]:
    """What an `apply` step takes of the unit. In training, this updates the running statistics."""
    refuse_single_row(unit.norm, rows)
    if _statistics.uses_batch(unit.norm):
        moments, group = _statistics.share_and_track(unit.norm, measure())
    else:
        moments, group = torch.stack(affine[2:]), ""
    return moments, *affine[:2], unit.norm.eps, unit.slope, group
