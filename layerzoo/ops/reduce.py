"""Folds each neighbourhood's features into one row, without gathering them first."""

from typing import Any

import torch
from torch import Tensor

from layerzoo.ops._checks import (
    check_choice,
    check_floats,
    check_indices,
    check_same_device,
    promote,
    wide_type,
)
from layerzoo.ops._packed import is_packed
from layerzoo.ops._registry import define
from layerzoo.ops.scatter import scatter_neighbors
from layerzoo.reference import reduce as reference


def reduce_neighbors(
    features: Tensor, index: Tensor, reduce: str = "max", *, weights: Tensor | None = None
) -> Tensor:
    """The max, min, sum or mean of each neighbourhood, with no (B, M, K, C) tensor.

    Empty slots (-1) take no part, and a row of them gives 0. A tied max or min sends its gradient
    to the first slot.

    Args:
        features: (B, N, C), or packed (P, C).
        index: (B, M, K), or (Q, K).
        reduce: "max", "min", "sum" or "mean".
        weights: of the shape of `index`, for "sum"; differentiable.

    Returns:
        (B, M, C), or (Q, C).
    """
    if is_packed(features):
        check_indices("index", index, "Q", "K")
        if weights is not None:
            check_floats("weights", weights, *index.shape)
            weights = weights.unsqueeze(0)
        as_one = features.unsqueeze(0), index.unsqueeze(0)
        return reduce_neighbors(*as_one, reduce, weights=weights).squeeze(0)
    check_floats("features", features, "B", "N", "C")
    check_indices("index", index, features.shape[0], "M", "K")
    check_choice("reduce", reduce, ("max", "min", "sum", "mean"))
    if weights is not None:
        if reduce != "sum":
            raise ValueError(f"weights go with reduce='sum', got reduce={reduce!r}")
        check_floats("weights", weights, *index.shape)
        features, weights = promote(features, weights)
        weights = weights.to(wide_type(features.dtype))
    check_same_device(features=features, index=index, weights=weights)
    if reduce in ("max", "min"):
        return _max(features, index, reduce == "min")[0]
    return _sum(features, index, weights, reduce == "mean")


def _fake_sum(features: Tensor, index: Tensor, *_: Any) -> Tensor:
    return features.new_empty(*index.shape[:2], features.shape[2])


def _save_sum(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    features, index, weights, ctx.is_mean = inputs
    ctx.save_for_backward(features if ctx.needs_input_grad[2] else None, index, weights)
    ctx.points = features.shape[1]


def _sum_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    features, index, weights = ctx.saved_tensors
    grad_features = None
    grad_weights = None if features is None else dot_neighbors(features, index, grad)
    if ctx.is_mean:
        counts = (index >= 0).sum(2, keepdim=True).clamp(min=1).to(wide_type(grad.dtype))
        weights = counts.reciprocal().expand_as(index) if weights is None else weights / counts
        grad_weights = None if grad_weights is None else grad_weights / counts
    if ctx.needs_input_grad[0]:
        grad_features = scatter_neighbors(grad, index, ctx.points, weights)
    return grad_features, None, grad_weights, None


_sum = define(
    "sum_neighbors(Tensor features, Tensor index, Tensor? weights, bool mean) -> Tensor",
    library="reduce",
    reference=reference.sum_neighbors,
    fake=_fake_sum,
    backward=_sum_backward,
    setup_context=_save_sum,
    per_cloud=True,
)


def _fake_max(features: Tensor, index: Tensor, smallest: bool) -> tuple[Tensor, Tensor]:
    reduced = _fake_sum(features, index)
    return reduced, torch.empty_like(reduced, dtype=torch.int32)


def _save_max(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[1], output[1])
    ctx.points = inputs[0].shape[1]
    ctx.set_materialize_grads(False)  # or the winners would get a tensor of zeros


def _max_backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    index, winners = ctx.saved_tensors
    if grad is None:
        return None, None, None
    return scatter_neighbors(grad, index, ctx.points, winners=winners), None, None


_max = define(
    "max_neighbors(Tensor features, Tensor index, bool smallest) -> (Tensor, Tensor)",
    library="reduce",
    reference=reference.max_neighbors,
    fake=_fake_max,
    backward=_max_backward,
    setup_context=_save_max,
    per_cloud=True,
)


def _fake_dot(features: Tensor, index: Tensor, rows: Tensor) -> Tensor:
    return features.new_empty(index.shape, dtype=wide_type(features.dtype))


def _dot_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    features, index, rows = ctx.saved_tensors
    grad_features = scatter_neighbors(rows, index, features.shape[1], grad)
    return grad_features, None, _sum(features, index, grad, False)


dot_neighbors = define(
    "dot_neighbors(Tensor features, Tensor index, Tensor rows) -> Tensor",
    library="reduce",
    reference=reference.dot_neighbors,
    fake=_fake_dot,
    backward=_dot_backward,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    per_cloud=True,
)
