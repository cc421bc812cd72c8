"""The chamfer distance: how far each cloud's points lie from the other cloud."""

from typing import Any

import torch
from torch import Tensor

from layerzoo.ops._checks import check_choice
from layerzoo.ops._pairs import checked_pair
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
    reduction: str = "mean",
) -> Tensor:
    """The mean distance to the nearest point of the other cloud, summed over both directions.

    Neighbours are exact, with ties going to the lowest index. It is differentiable in both clouds,
    to any order.

    Args:
        x, y: (B, N, D) and (B, M, D).
        metric: "squared" or "euclidean", whose gradient at distance 0 is 0.
        x_lengths, y_lengths: (B,). Rows past a cloud's length are never read.
        reduction: "mean", "sum" or "none", over the batch. A pair with an empty cloud gives 0 and
            is left out of the mean.

    Returns:
        A scalar, or (B,) with `reduction="none"`; float32 for half types.
    """
    x, y = checked_pair(x, y, x_lengths, y_lengths, reduction)
    check_choice("metric", metric, METRICS)
    return _chamfer(x, y, x_lengths, y_lengths, metric, reduction)[0]


def _fake(
    x: Tensor,
    y: Tensor,
    x_lengths: Tensor | None,
    y_lengths: Tensor | None,
    metric: str,
    reduction: str,
) -> tuple[Tensor, ...]:
    loss = x.new_empty(x.shape[:1] if reduction == "none" else ())
    return loss, *(cloud.new_empty(cloud.shape[:2], dtype=torch.int64) for cloud in (x, y))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.set_materialize_grads(False)  # or each backward would fill zeros for the indices
    ctx.save_for_backward(*inputs[:4], *output[1:])
    ctx.options = inputs[4:]


def _backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 6
    # Under create_graph=True the same formula runs as torch ops, which have derivatives.
    gradient = reference.chamfer_distance_backward if torch.is_grad_enabled() else _gradient
    deterministic = torch.are_deterministic_algorithms_enabled()
    arguments: tuple[Any, ...] = (*ctx.saved_tensors, *ctx.options, deterministic)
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
    fake=lambda grad, x, y, *_: (x.new_empty(x.shape), y.new_empty(y.shape)),
)
