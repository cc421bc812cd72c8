"""The chamfer distance: how far each cloud's points lie from the other cloud."""

from typing import Any

import torch
from torch import Tensor

from layerzoo.ops._checks import check_choice
from layerzoo.ops._pairs import checked_batches
from layerzoo.ops._registry import define
from layerzoo.reference import chamfer as reference

METRICS = ("squared", "euclidean")


def chamfer_distance(
    x: Tensor,
    y: Tensor,
    *,
    metric: str = "squared",
    x_lengths: Tensor | None = None,
    y_lengths: Tensor | None = None,
    x_offsets: Tensor | None = None,
    y_offsets: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The mean distance to the nearest point of the other cloud, summed over both directions.

    Neighbours are exact, with ties going to the lowest index. It is differentiable in both clouds,
    to any order.

    Args:
        x, y: (B, N, D) and (B, M, D), or packed (P, D) and (Q, D).
        metric: "squared" or "euclidean", whose gradient at distance 0 is 0.
        x_lengths, y_lengths: (B,). Rows past a cloud's length are never read.
        x_offsets, y_offsets: (B + 1,), where each packed cloud starts, and the last one ends.
        reduction: "mean", "sum" or "none", over the batch. A pair with an empty cloud gives 0 and
            is left out of the mean.

    Returns:
        A scalar, or (B,) with `reduction="none"`; float32 for half types.
    """
    x, y = checked_batches(x, y, x_lengths, y_lengths, x_offsets, y_offsets, reduction)
    check_choice("metric", metric, METRICS)
    if x_offsets is not None:
        return _chamfer_packed(x, y, x_offsets, y_offsets, metric, reduction)[0]
    return _chamfer(x, y, x_lengths, y_lengths, metric, reduction)[0]


def _fake(
    x: Tensor,
    y: Tensor,
    x_bounds: Any,
    y_bounds: Any,
    metric: str,
    reduction: str,
) -> tuple[Tensor, ...]:
    pairs = x_bounds.shape[0] - 1 if x.dim() == 2 else x.shape[0]
    loss = x.new_empty((pairs,) if reduction == "none" else ())
    return loss, *(cloud.new_empty(cloud.shape[:-1], dtype=torch.int64) for cloud in (x, y))


def _fake_gradient(grad: Tensor, x: Tensor, y: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), y.new_empty(y.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.set_materialize_grads(False)  # or each backward would fill zeros for the indices
    ctx.save_for_backward(*inputs[:4], *output[1:])
    ctx.options = inputs[4:]


def _backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 6
    deterministic = torch.are_deterministic_algorithms_enabled()
    arguments: tuple[Any, ...] = (*ctx.saved_tensors, *ctx.options, deterministic)
    is_packed = arguments[0].dim() == 2
    gradient = _gradient_packed if is_packed else _gradient
    if torch.is_grad_enabled():  # the same formula as torch ops, which have derivatives
        gradient = (
            reference.chamfer_distance_packed_backward
            if is_packed
            else reference.chamfer_distance_backward
        )
    return *gradient(grad, *arguments), None, None, None, None


_chamfer = define(
    "chamfer_distance(Tensor x, Tensor y, Tensor? x_lengths, Tensor? y_lengths, str metric, "
    "str reduction) -> (Tensor loss, Tensor x_nearest, Tensor y_nearest)",
    library="chamfer",
    reference=reference.chamfer_distance,
    fake=_fake,
    backward=_backward,
    setup_context=_save,
)
_gradient = define(
    "chamfer_distance_backward(Tensor grad, Tensor x, Tensor y, Tensor? x_lengths, "
    "Tensor? y_lengths, Tensor x_nearest, Tensor y_nearest, str metric, str reduction, "
    "bool deterministic) -> (Tensor, Tensor)",
    library="chamfer",
    reference=reference.chamfer_distance_backward,
    fake=_fake_gradient,
)
_chamfer_packed = define(
    "chamfer_distance_packed(Tensor x, Tensor y, Tensor? x_offsets, Tensor? y_offsets, str metric, "
    "str reduction) -> (Tensor loss, Tensor x_nearest, Tensor y_nearest)",
    library="chamfer",
    reference=reference.chamfer_distance_packed,
    fake=_fake,
    backward=_backward,
    setup_context=_save,
)
_gradient_packed = define(
    "chamfer_distance_packed_backward(Tensor grad, Tensor x, Tensor y, Tensor? x_offsets, "
    "Tensor? y_offsets, Tensor x_nearest, Tensor y_nearest, str metric, str reduction, "
    "bool deterministic) -> (Tensor, Tensor)",
    library="chamfer",
    reference=reference.chamfer_distance_packed_backward,
    fake=_fake_gradient,
)
