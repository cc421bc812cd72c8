"""The quadratic loss, with an explicit gradient kernel."""

from typing import Any

import torch
from torch import Tensor

from layerzoo.ops._checks import (
    REDUCTIONS,
    as_number,
    check_choice,
    check_floats,
    check_same_device,
    check_shape,
    promote,
    wide_type,
)
from layerzoo.ops._registry import define, refuse_second_derivative
from layerzoo.reference import quadratic_loss as reference


def quadratic_loss(
    input: Tensor, target: Tensor | None = None, *, scale: float = 2.0, reduction: str = "mean"
) -> Tensor:
    """`scale * (input - target)**2`: by default 2a², with gradient 4a.

    Args:
        input: any shape.
        target: the same shape, or None for zeros; differentiable.
        reduction: "mean", "sum" or "none".
    """
    check_floats("input", input)
    check_choice("reduction", reduction, REDUCTIONS)
    if target is not None:
        check_floats("target", target)
        check_shape("target", target, *input.shape)
        check_same_device(input=input, target=target)
        input, target = promote(input, target)
    return _loss(input, target, as_number("scale", scale), reduction)


def _fake_loss(input: Tensor, target: Tensor | None, scale: float, reduction: str) -> Tensor:
    return input.new_empty(input.shape if reduction == "none" else (), dtype=wide_type(input.dtype))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.options = inputs[2:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    # Under create_graph=True autograd must see the formula, to differentiate it again.
    gradient = reference.quadratic_loss_backward if torch.is_grad_enabled() else _gradient
    grad_input = gradient(grad, *ctx.saved_tensors, *ctx.options)
    return grad_input, -grad_input if ctx.needs_input_grad[1] else None, None, None


_loss = define(
    "quadratic_loss(Tensor input, Tensor? target, float scale, str reduction) -> Tensor",
    library="quadratic_loss",
    reference=reference.quadratic_loss,
    fake=_fake_loss,
    backward=_backward,
    setup_context=_save,
)
_gradient = define(
    "quadratic_loss_backward(Tensor grad, Tensor input, Tensor? target, float scale, "
    "str reduction) -> Tensor",
    library="quadratic_loss",
    reference=reference.quadratic_loss_backward,
    fake=lambda grad, input, *_: input.new_empty(input.shape),
    backward=refuse_second_derivative("quadratic_loss_backward, called directly,"),
)
