"""The adjoint of gathering and of reducing, which is their gradient."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layerzoo.ops._registry import define
from layerzoo.reference import gather as reference


def scatter_neighbors(
    values: Tensor,
    index: Tensor,
    points: int,
    weights: Tensor | None = None,
    winners: Tensor | None = None,
) -> Tensor:
    """`sums[b, index[b, m, k]] += weights[b, m, k] * values[b, m]`, of shape (B, points, C).

    `weights` are float32, or float64 for float64 values. With `winners` (B, M, C), each channel
    goes to that one slot alone.
    """
    deterministic = torch.are_deterministic_algorithms_enabled()
    return _scatter(values, index, weights, winners, points, deterministic)


def scatter_slots(values: Tensor, index: Tensor, points: int) -> Tensor:
    """The adjoint of `gather_neighbors`: `values` has a row for each slot of `index`."""
    slots = index.flatten(1).unsqueeze(2)
    # Not `flatten`, which `is_grads_batched=True` can't do.
    return scatter_neighbors(values.reshape(*slots.shape[:2], values.shape[-1]), slots, points)


def _fake(
    values: Tensor,
    index: Tensor,
    weights: Tensor | None,
    winners: Tensor | None,
    points: int,
    deterministic: bool,
) -> Tensor:
    return values.new_empty(values.shape[0], points, values.shape[2])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    values, index, weights, winners, *_ = inputs
    ctx.save_for_backward(None if weights is None else values, index, weights, winners)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    values, index, weights, winners = ctx.saved_tensors
    if winners is not None:
        # A spare slot and a spare row of zeros in front serve the channels without a winner.
        rows = F.pad(index.long() + 1, (1, 0)).gather(2, winners.long() + 1)
        return F.pad(grad, (0, 0, 1, 0)).gather(1, rows), None, None, None, None, None
    # By name, since the reductions import this module for their own gradients.
    ops = torch.ops.layerzoo
    grad_weights = None if weights is None else ops.dot_neighbors(grad, index, values)
    return ops.sum_neighbors(grad, index, weights, False), None, grad_weights, None, None, None


_scatter = define(
    "scatter_neighbors(Tensor values, Tensor index, Tensor? weights, Tensor? winners, "
    "SymInt points, bool deterministic) -> Tensor",
    library="scatter",
    reference=reference.scatter_neighbors,
    fake=_fake,
    backward=_backward,
    setup_context=_save,
    per_cloud=True,
)
