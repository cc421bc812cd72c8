"""Cross entropy with class weights, label smoothing and a focal factor, in one pass."""

from typing import Any

import torch
from torch import Tensor

from layerzoo.ops._checks import (
    ANY_SIGN,
    REDUCTIONS,
    as_count,
    as_number,
    check_choice,
    check_floats,
    check_indices,
    check_same_device,
    wide_type,
)
from layerzoo.ops._registry import define, refuse_second_derivative
from layerzoo.reference import cross_entropy as reference

_CONSTANT_WEIGHT = "weight must not require grad: cross_entropy gives it no gradient"


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    focal_gamma: float = 0.0,
    reduction: str = "mean",
    dim: int = -1,
) -> Tensor:
    """torch's cross entropy, with each item multiplied by `(1 - p_target)**focal_gamma`.

    Args:
        logits: any shape, with C classes along `dim`: the last by default, where torch has 1.
        target: class numbers, in the shape of `logits` without `dim`.
        weight: (C,), constant. The mean divides by the sum of the targets' weights.
        ignore_index: items with this target count for nothing.
        label_smoothing: the share of each target that is spread evenly over all C classes.
        reduction: "mean", "sum" or "none".
    """
    check_floats("logits", logits)
    rank = logits.dim()
    if not -rank <= as_count("dim", dim, ANY_SIGN) < rank:
        raise ValueError(f"dim must be a dimension of logits {tuple(logits.shape)}, got {dim}")
    if dim % rank != rank - 1:
        logits = logits.movedim(dim, -1)
    check_indices("target", target)
    if target.shape != logits.shape[:-1]:
        raise ValueError(
            f"target must have shape {tuple(logits.shape[:-1])}, got {tuple(target.shape)}; the "
            f"classes of logits lie along dim={dim} (for torch's layout, pass dim=1)"
        )
    check_choice("reduction", reduction, REDUCTIONS)
    if weight is not None:
        check_floats("weight", weight, logits.shape[-1])
        if weight.requires_grad and torch.is_grad_enabled():
            raise ValueError(_CONSTANT_WEIGHT)
        if weight.dtype == torch.float64:
            logits = logits.double()
        weight = weight.to(wide_type(logits.dtype))
    check_same_device(logits=logits, target=target, weight=weight)
    return _loss(
        logits,
        target,
        weight,
        as_count("ignore_index", ignore_index, ANY_SIGN),
        as_number("label_smoothing", label_smoothing, 0, 1),
        as_number("focal_gamma", focal_gamma, 0),
        reduction,
    )[0]


def _fake_loss(logits: Tensor, target: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    dtype = wide_type(logits.dtype)
    value = logits.new_empty(target.shape if options[-1] == "none" else (), dtype=dtype)
    return value, logits.new_empty((), dtype=dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    total_weight = output[1]
    ctx.mark_non_differentiable(total_weight)
    ctx.set_materialize_grads(False)  # saves a launch that would fill in its zero
    ctx.save_for_backward(total_weight, *inputs[:3])
    ctx.options = inputs[3:]


def _backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if ctx.needs_input_grad[2]:  # A transform hid that from the first check.
        raise ValueError(_CONSTANT_WEIGHT)
    # Under create_graph=True autograd must see the formula, to differentiate it again.
    gradient = reference.cross_entropy_backward if torch.is_grad_enabled() else _gradient
    grad_logits = None if grad is None else gradient(grad, *ctx.saved_tensors, *ctx.options)
    return grad_logits, None, None, None, None, None, None


_ARGUMENTS = (
    "Tensor logits, Tensor target, Tensor? weight, int ignore_index, float label_smoothing, "
    "float focal_gamma, str reduction"
)
_loss = define(
    f"cross_entropy({_ARGUMENTS}) -> (Tensor, Tensor)",
    library="cross_entropy",
    reference=reference.cross_entropy,
    fake=_fake_loss,
    backward=_backward,
    setup_context=_save,
)
_gradient = define(
    f"cross_entropy_backward(Tensor grad, Tensor total_weight, {_ARGUMENTS}) -> Tensor",
    library="cross_entropy",
    reference=reference.cross_entropy_backward,
    fake=lambda grad, total_weight, logits, *_: logits.new_empty(logits.shape),
    backward=refuse_second_derivative("cross_entropy_backward, called directly,"),
)
