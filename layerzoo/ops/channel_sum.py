"""Weighted sums over neighbours for channel-first features, with no transposed copy."""

from typing import Any

from torch import Tensor

from layerzoo.ops._registry import define
from layerzoo.ops.reduce import dot_neighbors
from layerzoo.ops.scatter import scatter_neighbors
from layerzoo.reference import reduce as reference


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    features, index, weights = inputs
    ctx.save_for_backward(features if ctx.needs_input_grad[2] else None, index, weights)
    ctx.points = features.shape[2]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    features, index, weights = ctx.saved_tensors
    rows, grad_features = grad.mT.contiguous(), None
    if ctx.needs_input_grad[0]:
        grad_features = scatter_neighbors(rows, index, ctx.points, weights).mT.contiguous()
    grad_weights = None if features is None else dot_neighbors(features.mT, index, rows)
    return grad_features, None, grad_weights


# (B, C, N) and (B, M, K) give (B, C, M). Weights are float32, or float64 for float64 features.
sum_channels = define(
    "sum_channels(Tensor features, Tensor index, Tensor? weights) -> Tensor",
    library="channel_sum",
    reference=lambda features, index, weights: (
        reference.sum_neighbors(features.mT, index, weights, False).mT
    ),
    fake=lambda features, index, _: features.new_empty(*features.shape[:2], index.shape[1]),
    backward=_backward,
    setup_context=_save,
    per_cloud=True,
)
