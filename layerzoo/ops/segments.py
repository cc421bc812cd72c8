"""Folds groups of rows into one row each: runs between offsets, or the rows that share an index."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layerzoo.ops._checks import (
    as_count,
    check_choice,
    check_floats,
    check_indices,
    check_same_device,
)
from layerzoo.ops._registry import define
from layerzoo.reference import segments as reference

_REDUCTIONS = ("max", "min", "sum", "mean")


def reduce_segments(values: Tensor, offsets: Tensor, reduce: str = "max") -> Tensor:
    """The max, min, sum or mean of each run of rows, such as each cloud of a packed batch.

    An empty segment gives 0. A tied max or min sends its gradient to the first row. Results repeat
    bit for bit.

    Args:
        values: (P, ...), with P < 2³¹ for max and min.
        offsets: (B + 1,), rising from 0. Rows past the last offset take no part.
        reduce: "max", "min", "sum" or "mean".

    Returns:
        (B, ...).
    """
    _check_values(values)
    check_indices("offsets", offsets, "B + 1")
    if offsets.shape[0] == 0:
        raise ValueError("offsets must have shape (B + 1,) and start at 0, got none")
    check_choice("reduce", reduce, _REDUCTIONS)
    check_same_device(values=values, offsets=offsets)
    return reduce_in_order(values, offsets, None, reduce)


def reduce_by_index(values: Tensor, index: Tensor, count: int, reduce: str = "sum") -> Tensor:
    """The sum, mean, max or min of the rows that share an index.

    A group without rows gives 0. A tied max or min sends its gradient to the first row.

    Args:
        values: (P, ...), with P < 2³¹.
        index: (P,), each row's group, in any order. A row of -1 is left out.
        count: the number of groups.
        reduce: "sum", "mean", "max" or "min".

    Returns:
        (count, ...).
    """
    count = _check_groups(values, index, count)
    check_choice("reduce", reduce, _REDUCTIONS)
    offsets, order = group_rows(index, count, will_sum=reduce in ("sum", "mean"))
    return reduce_in_order(values, offsets, order, reduce)


def softmax_by_index(values: Tensor, index: Tensor, count: int) -> Tensor:
    """The softmax over the rows that share an index, in each channel.

    Args:
        values: (P, ...), with P < 2³¹.
        index: (P,), each row's group, in any order. A row of -1 gives 0.
        count: the number of groups.

    Returns:
        (P, ...).
    """
    count = _check_groups(values, index, count)
    offsets, order = group_rows(index, count, will_sum=True)
    return _shaped_like(_softmax(as_rows(values), offsets, order), values)


def group_rows(index: Tensor, count: int, *, will_sum: bool) -> tuple[Tensor, Tensor]:
    """`offsets` and `order`, with group g's rows in `order[offsets[g] : offsets[g + 1]]`."""
    # A GPU lists a group's rows in any order, which only the rounding of a sum can show.
    if will_sum and index.is_cuda and torch.are_deterministic_algorithms_enabled():
        return reference.group_rows(index, count)
    return _group(index, count)


def as_rows(values: Tensor) -> Tensor:
    """(P, ...) as (P, C)."""
    if values.dim() == 2:
        return values
    return values.reshape(values.shape[0], math.prod(values.shape[1:]))


def _shaped_like(rows: Tensor, values: Tensor) -> Tensor:
    return rows if values.dim() == 2 else rows.view(rows.shape[0], *values.shape[1:])


def _check_values(values: Tensor) -> None:
    check_floats("values", values)
    if values.dim() == 0:
        raise ValueError("values must have shape (P, ...), got ()")


def _check_groups(values: Tensor, index: Tensor, count: int) -> int:
    _check_values(values)
    check_indices("index", index, values.shape[0])
    check_same_device(values=values, index=index)
    return as_count("count", count)


def reduce_in_order(values: Tensor, offsets: Tensor, order: Tensor | None, reduce: str) -> Tensor:
    """Folds `values[order[offsets[g] : offsets[g + 1]]]`; `order` has every row once."""
    if reduce in ("max", "min"):
        folded = max_segments(as_rows(values), offsets, order, reduce == "min")[0]
    else:
        folded = _sum(as_rows(values), offsets, order, reduce == "mean")
    return _shaped_like(folded, values)


def _fake_group(index: Tensor, count: int) -> tuple[Tensor, Tensor]:
    offsets = index.new_empty(count + 1, dtype=torch.int64)
    return offsets, offsets.new_empty(index.shape)


_group = define(
    "group_rows(Tensor index, SymInt count) -> (Tensor, Tensor)",
    library="group_rows",
    reference=reference.group_rows,
    fake=_fake_group,
)


def _fake_sum(values: Tensor, offsets: Tensor, *_: Any) -> Tensor:
    return values.new_empty(offsets.shape[0] - 1, values.shape[1])


def _save_sum(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    values, offsets, order, ctx.is_mean = inputs
    ctx.save_for_backward(offsets, order)
    ctx.rows = values.shape[0]


def _sum_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _spread(grad, *ctx.saved_tensors, None, ctx.rows, ctx.is_mean), None, None, None


_sum = define(
    "sum_segments(Tensor values, Tensor offsets, Tensor? order, bool mean) -> Tensor",
    library="segments",
    reference=reference.sum_segments,
    fake=_fake_sum,
    backward=_sum_backward,
    setup_context=_save_sum,
)


def _fake_max(values: Tensor, offsets: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    folded = _fake_sum(values, offsets)
    return folded, torch.empty_like(folded, dtype=torch.int32)


def _save_max(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    values, offsets, order, _ = inputs
    ctx.save_for_backward(offsets, order, output[1])
    ctx.rows = values.shape[0]
    ctx.set_materialize_grads(False)  # or the winners would get a tensor of zeros


def _max_backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    spread = None if grad is None else _spread(grad, *ctx.saved_tensors, ctx.rows, False)
    return spread, None, None, None


# Also returns the int32 row that each result came from, or -1.
max_segments = define(
    "max_segments(Tensor values, Tensor offsets, Tensor? order, bool smallest) -> (Tensor, Tensor)",
    library="segments",
    reference=reference.max_segments,
    fake=_fake_max,
    backward=_max_backward,
    setup_context=_save_max,
)


def _softmax_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    shares, offsets, order = ctx.saved_tensors
    products = grad * shares
    totals = _sum(products, offsets, order, False)
    spread = _spread(totals, offsets, order, None, shares.shape[0], False)
    return products.addcmul(shares, spread, value=-1), None, None


_softmax = define(
    "softmax_segments(Tensor values, Tensor offsets, Tensor? order) -> Tensor",
    library="segments",
    reference=reference.softmax_segments,
    fake=lambda values, offsets, order: values.new_empty(values.shape),
    backward=_softmax_backward,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output, *inputs[1:]),
)


def _fake_spread(
    folded: Tensor, offsets: Tensor, order: Tensor | None, winners: Any, rows: int, mean: bool
) -> Tensor:
    return folded.new_empty(rows, folded.shape[1])


def _save_spread(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:4])
    ctx.is_mean = inputs[5]


def _spread_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    offsets, order, winners = ctx.saved_tensors
    if winners is None:
        folded = _sum(grad, offsets, order, ctx.is_mean)
    else:  # A spare row of zeros in front serves the empty segments.
        folded = F.pad(grad, (0, 0, 1, 0)).gather(0, winners.long() + 1)
    return folded, None, None, None, None, None


_spread = define(
    "spread_segments(Tensor folded, Tensor offsets, Tensor? order, Tensor? winners, SymInt rows, "
    "bool mean) -> Tensor",
    library="segments",
    reference=reference.spread_segments,
    fake=_fake_spread,
    backward=_spread_backward,
    setup_context=_save_spread,
)
