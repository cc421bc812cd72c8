"""The private op under NeighborPool; csrc/fused_layers/offset_max.h defines it."""

from typing import Any

import torch
from torch import Tensor

from layerzoo.ops._registry import define
from layerzoo.ops.scatter import scatter_neighbors
from layerzoo.reference import offset_max as reference


def max_with_offsets(features: Tensor, index: Tensor, points: Tensor, weight: Tensor) -> Tensor:
    """`max_j features[j] + weight @ (points[j] - points[i])` over the neighbours `j` of each `i`.

    The offsets are taken first, so it holds as well far from the origin. `weight` is (C, 3) and
    float32, or float64 for float64 features. A point with no neighbour gives 0.
    """
    if points.dtype == torch.float64:  # Rounding them first would lose their precision.
        return _max(features.double(), index, points, weight.double())[0].to(features.dtype)
    return _max(features, index, points.to(weight.dtype), weight)[0]


def _fake(features: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    return features.new_empty(features.shape), features.new_empty(features.shape, dtype=torch.int32)


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[1:], output[1])
    ctx.set_materialize_grads(False)  # or the winners would get a tensor of zeros


def _backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return None, None, None, None
    index, points, weight, winners = ctx.saved_tensors
    of_features = scatter_neighbors(grad, index, points.shape[1], winners=winners)
    of_points = of_weight = None
    if ctx.needs_input_grad[2]:
        of_points = (of_features.to(weight.dtype) - grad.where(winners >= 0, 0)) @ weight
    if ctx.needs_input_grad[3]:
        # Under create_graph=True the same formula runs as torch ops, which have derivatives.
        gradient = reference.weight_gradient if torch.is_grad_enabled() else _weight_gradient
        of_weight = gradient(grad, index, points, winners).t()
    return of_features, None, of_points, of_weight


_max = define(
    "_offset_max(Tensor features, Tensor index, Tensor points, Tensor weight) -> (Tensor, Tensor)",
    library="fused_layers",
    reference=reference.offset_max,
    fake=_fake,
    backward=_backward,
    setup_context=_save,
)
_weight_gradient = define(
    "_offset_max_backward(Tensor grad, Tensor index, Tensor points, Tensor winners) -> Tensor",
    library="fused_layers",
    reference=reference.weight_gradient,
    fake=lambda grad, index, points, winners: points.new_empty(3, grad.shape[2]),
)
