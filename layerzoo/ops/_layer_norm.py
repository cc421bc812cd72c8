"""LayerNorm over (R, C) rows, with a sum before or after it in the same pass.

Unlike torch's under autocast, rows keep their type. Only a GPU has kernels, for multiples of 4
channels up to 512; the rest is torch's LayerNorm.
"""

from typing import Any

import torch
from torch import Tensor

from layerzoo.ops._registry import define, refuse_second_derivative
from layerzoo.reference import layer_norm as reference


def layer_norm_add(
    rows: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor, eps: float
) -> Tensor:
    """LayerNorm(rows) + residual, in the type of the rows."""
    if not has_kernel(rows):
        return reference.layer_norm_add(rows, residual, weight, bias, eps)
    residual = None if residual is None else residual.to(rows.dtype)
    return _norm_add(rows, residual, weight.float(), bias.float(), eps)


def add_layer_norm(
    rows: Tensor, branch: Tensor, scale: Tensor | None, weight: Tensor, bias: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """rows + scale * branch, and its LayerNorm. `scale` is (R,) constants in the rows' type."""
    if not has_kernel(rows):
        return reference.add_layer_norm(rows, branch, scale, weight, bias, eps)
    return _add_norm(rows, branch.to(rows.dtype), scale, weight.float(), bias.float(), eps)


def has_kernel(rows: Tensor) -> bool:
    channels = rows.shape[1]
    return rows.is_cuda and rows.dtype != torch.float64 and channels % 4 == 0 and channels <= 512


def _differentiate(*arguments: Any) -> tuple[Tensor, ...]:
    # Under create_graph=True autograd must see the formula, to differentiate it again.
    return (reference.layer_norm_backward if torch.is_grad_enabled() else _gradient)(*arguments)


def _save_norm_add(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    rows, residual, weight, _, ctx.eps = inputs
    ctx.has_residual = residual is not None
    ctx.save_for_backward(rows, None, weight)


def _backward_norm_add(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    grad_rows, _, *parameters = _differentiate(grad, None, *ctx.saved_tensors, ctx.eps)
    return grad_rows, grad if ctx.has_residual else None, *parameters, None


def _save_add_norm(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _, _, scale, weight, _, ctx.eps = inputs
    ctx.save_for_backward(output[0], scale, weight)


def _backward_add_norm(ctx: Any, grad_sum: Tensor, grad: Tensor) -> tuple[Tensor | None, ...]:
    total, scale, weight = ctx.saved_tensors
    grad_rows, scaled, *parameters = _differentiate(grad, grad_sum, total, scale, weight, ctx.eps)
    return grad_rows, grad_rows if scale is None else scaled, None, *parameters, None


def _fake_gradient(
    grad: Tensor, _: Any, rows: Tensor, scale: Tensor | None, weight: Tensor, eps: float
) -> tuple[Tensor, ...]:
    branch = rows[:0] if scale is None else rows
    return tuple(like.new_empty(like.shape) for like in (rows, branch, weight, weight))


_norm_add = define(
    "_layer_norm_add(Tensor rows, Tensor? residual, Tensor weight, Tensor bias, float eps) "
    "-> Tensor",
    library="layer_norm",
    reference=reference.layer_norm_add,
    fake=lambda rows, *_: rows.new_empty(rows.shape),
    backward=_backward_norm_add,
    setup_context=_save_norm_add,
)
_add_norm = define(
    "_add_layer_norm(Tensor rows, Tensor branch, Tensor? scale, Tensor weight, Tensor bias, "
    "float eps) -> (Tensor, Tensor)",
    library="layer_norm",
    reference=reference.add_layer_norm,
    fake=lambda rows, *_: (rows.new_empty(rows.shape), rows.new_empty(rows.shape)),
    backward=_backward_add_norm,
    setup_context=_save_add_norm,
)
_gradient = define(
    "_layer_norm_backward(Tensor grad_result, Tensor? grad_sum, Tensor rows, Tensor? scale, "
    "Tensor weight, float eps) -> (Tensor, Tensor, Tensor, Tensor)",
    library="layer_norm",
    reference=reference.layer_norm_backward,
    fake=_fake_gradient,
    backward=refuse_second_derivative("_layer_norm_backward, called directly,"),
)
