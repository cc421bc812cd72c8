"""The debiased Sinkhorn divergence: optimal transport between clouds, blurred to a chosen scale."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor

from layerzoo.ops._checks import as_number, as_positive
from layerzoo.ops._pairs import checked_batches
from layerzoo.ops._registry import define
from layerzoo.ops._transforms import without_derivative
from layerzoo.reference import sinkhorn as reference
from layerzoo.reference.packed import cloud_of_rows
from layerzoo.reference.pairs import reduce_pairs

_MAX_SCALING = 0.9999
_LEAST_USEFUL_SCALING = 0.2


def sinkhorn_divergence(
    x: Tensor,
    y: Tensor,
    *,
    blur: float = 0.05,
    scaling: float = 0.5,
    x_lengths: Tensor | None = None,
    y_lengths: Tensor | None = None,
    x_offsets: Tensor | None = None,
    y_offsets: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The cost of moving one cloud onto the other, with cost ½‖x − y‖² and uniform weights.

    It is 0 between equal clouds. Its gradient, in both clouds, is the one at convergence, and
    can't be differentiated again. Memory is linear in N + M.

    Args:
        x, y: (B, N, D) and (B, M, D), or packed (P, D) and (Q, D).
        blur: the distance, in the points' units, below which detail fades; ε = blur².
        scaling: the ratio of each step's scale to the one before, from the diagonal of the pair's
            bounding box down to `blur`. Nearer to 1 is more accurate and slower, up to 0.9999.
        x_lengths, y_lengths: (B,). Rows past a cloud's length are never read.
        x_offsets, y_offsets: (B + 1,), where each packed cloud starts, and the last one ends.
        reduction: "mean", "sum" or "none", over the batch. A pair with an empty cloud gives 0 and
            is left out of the mean.

    Returns:
        A scalar, or (B,) with `reduction="none"`; float32 for half types.
    """
    x, y = checked_batches(x, y, x_lengths, y_lengths, x_offsets, y_offsets, reduction)
    blur, scaling = checked_schedule(blur, scaling)
    if x_offsets is not None and y_offsets is not None:
        divergence, _, _ = _solve_packed(x, y, x_offsets, y_offsets, blur, scaling)
        return reduce_pairs(divergence, x_offsets.diff(), y_offsets.diff(), reduction)
    divergence, _, _ = _solve(x, y, x_lengths, y_lengths, blur, scaling)
    return reduce_pairs(divergence, x_lengths, y_lengths, reduction)


def checked_schedule(blur: float, scaling: float) -> tuple[float, float]:
    blur, scaling = as_positive("blur", blur), as_number("scaling", scaling)
    if not 0 < scaling < 1:
        raise ValueError(f"scaling must be above 0 and below 1, got {scaling}")
    if scaling > _MAX_SCALING:
        raise ValueError(
            f"scaling must be at most {_MAX_SCALING}, got {scaling}: halving the scale would take "
            f"{math.log(0.5) / math.log(scaling):,.0f} passes over the clouds"
        )
    if scaling < _LEAST_USEFUL_SCALING and not torch.compiler.is_compiling():
        warnings.warn(
            f"scaling={scaling} leaves too few steps to converge, so the divergence comes out "
            "too low; use 0.5 to train, and 0.9 or more to report a figure",
            stacklevel=3,
        )
    return blur, scaling


def _fake(x: Tensor, y: Tensor, x_bounds: Any, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    pairs = x_bounds.shape[0] - 1 if x.dim() == 2 else x.shape[0]
    return x.new_empty(pairs), x.new_empty(x.shape), y.new_empty(y.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*inputs[:4], *output[1:])


def _of_each_point(of_pairs: Tensor, points: Tensor, bounds: Tensor) -> Tensor:
    if points.dim() == 3:
        return of_pairs.view(-1, 1, 1)
    return of_pairs.index_select(0, cloud_of_rows(bounds, points.shape[0])).unsqueeze(1)


def _backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    x, y, x_bounds, y_bounds, *gradients = ctx.saved_tensors
    refusal = "sinkhorn_divergence can't be differentiated twice"
    x_grad, y_grad = (
        _of_each_point(grad, gradient, bounds) * without_derivative(refusal, gradient, x, y)
        if needed and grad is not None
        else None
        for gradient, bounds, needed in zip(
            gradients, (x_bounds, y_bounds), ctx.needs_input_grad[:2], strict=True
        )
    )
    return x_grad, y_grad, None, None, None, None


_solve = define(
    "sinkhorn_divergence(Tensor x, Tensor y, Tensor? x_lengths, Tensor? y_lengths, float blur, "
    "float scaling) -> (Tensor divergence, Tensor x_gradient, Tensor y_gradient)",
    library="sinkhorn",
    reference=reference.sinkhorn_divergence,
    fake=_fake,
    backward=_backward,
    setup_context=_save,
    per_cloud=True,
)
_solve_packed = define(
    "sinkhorn_divergence_packed(Tensor x, Tensor y, Tensor? x_offsets, Tensor? y_offsets, "
    "float blur, float scaling) -> (Tensor divergence, Tensor x_gradient, Tensor y_gradient)",
    library="sinkhorn",
    reference=reference.sinkhorn_divergence_packed,
    fake=_fake,
    backward=_backward,
    setup_context=_save,
)
