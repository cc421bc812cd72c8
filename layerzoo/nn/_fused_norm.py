"""Runs a BatchNorm module and a leaky ReLU through the fused ops.

The module only holds parameters, running statistics and settings; its own `forward` is not called.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from layerzoo.nn._statistics import _merge_ranks, process_group
from layerzoo.ops import _batch_norm as steps
from layerzoo.ops._checks import wide_type

Norm = nn.BatchNorm1d | nn.SyncBatchNorm


def activate(x: Tensor, norm: Norm, slope: float) -> Tensor:
    """Normalises `(..., C)` over its leading dimensions, then activates it."""
    rows = x.reshape(1, -1, x.shape[-1]), None, None, None
    arguments = _arguments(norm, slope, x, x.shape[:-1], lambda: steps.rows_moments(*rows))
    return steps.rows_apply(*rows, *arguments).view(x.shape)


def activate_groups(
    x: Tensor, index: Tensor | None, offsets: Tensor, weight: Tensor, norm: Norm, slope: float
) -> Tensor:
    """`activate(gather_neighbors(x, index) + offsets @ weight.T)`, without storing that sum.

    `offsets` is `(B, M, K, 3)`. An `x` of no rows adds nothing, and no `index` takes rows in order.
    """
    wide, shape = wide_type(x.dtype), offsets.shape[:-1]
    flat_index = None if index is None else index.flatten(1)
    rows = x, flat_index, offsets.flatten(1, 2).to(wide), weight.to(wide).contiguous()
    arguments = _arguments(norm, slope, x, shape, lambda: steps.rows_moments(*rows))
    return steps.rows_apply(*rows, *arguments).unflatten(1, shape[1:])


def pool(
    x: Tensor,
    norm: Norm,
    slope: float,
    *,
    projection: Tensor | None = None,
    with_mean: bool = False,
) -> Tensor:
    """The max of `activate(x)` over dim -2, joined with the mean if `with_mean`.

    With `projection`, it is that of `x @ projection.T`, which is then made anew for the gradient.
    """
    groups, weight = x.reshape(-1, *x.shape[-2:]), norm.weight.to(wide_type(x.dtype))
    moments, best, slot = steps.pool_moments(groups, projection, weight)
    arguments = _arguments(norm, slope, x, x.shape[:-1], lambda: moments)
    largest, mean = steps.pool_apply(groups, projection, best, slot, with_mean, *arguments)
    # Long groups come back in pieces.
    pooled = largest.squeeze(1) if largest.shape[1] == 1 else largest.max(dim=1).values
    if with_mean:
        pooled = torch.cat([pooled, mean.sum(dim=1).to(x.dtype)], dim=-1)
    return pooled.view(*x.shape[:-2], pooled.shape[-1])


def pool_edges(uv: Tensor, index: Tensor, norm: Norm, slope: float) -> Tensor:
    """Per point `i`, the max over its neighbours `j` of `activate(u[j] + v[i])`."""
    moments, *extremes = steps.edge_moments(uv, index, norm.weight.to(wide_type(uv.dtype)))
    arguments = _arguments(norm, slope, uv, index.shape, lambda: moments)
    return steps.edge_apply(uv, index, *extremes, *arguments)


def _arguments(
    norm: Norm, slope: float, x: Tensor, rows: torch.Size, measure: Callable[[], Tensor]
) -> tuple[Any, ...]:
    """What an `apply` step takes of `norm`. In training, this updates the running statistics."""
    wide, group = wide_type(x.dtype), process_group(norm)
    if not norm.training and norm.running_mean is not None and norm.running_var is not None:
        moments = torch.stack([norm.running_mean, norm.running_var]).to(wide)
    elif group:
        moments = _merge_ranks(measure(), group)
    elif all(size == 1 for size in rows):
        raise ValueError(
            "BatchNorm needs more than one value per channel in training, got one: "
            "use a larger batch, or call eval()"
        )
    else:
        moments = measure()
    if norm.training and norm.track_running_stats and (group or all(size > 0 for size in rows)):
        _track(norm, moments)
    return moments, norm.weight.to(wide), norm.bias.to(wide), norm.eps, slope, group


@torch.no_grad()
def _track(norm: Any, moments: Tensor) -> None:
    norm.num_batches_tracked.add_(1)
    running = [norm.running_mean, norm.running_var]
    moments = moments.to(norm.running_mean.dtype)
    if norm.momentum is None:
        for statistic, value in zip(running, moments[::2], strict=True):
            statistic.add_((value - statistic) / norm.num_batches_tracked)
    else:
        torch._foreach_lerp_(running, [moments[0], moments[2]], norm.momentum)
