"""The Lovász-softmax loss, a surrogate of 1 - mean IoU."""

from typing import Any

import torch
from torch import Tensor

from layerzoo.ops._checks import (
    ANY_SIGN,
    as_count,
    check_floats,
    check_indices,
    check_same_device,
    wide_type,
)
from layerzoo.ops._registry import define
from layerzoo.reference import lovasz as reference


def lovasz_softmax(logits: Tensor, target: Tensor, *, ignore_index: int = -100) -> Tensor:
    """Berman et al. 2018, over all items together, averaged over the classes among the targets.

    With no target left it is 0.

    Args:
        logits: (..., C).
        target: class numbers, in the shape of `logits` without C.
        ignore_index: items with this target count for nothing.
    """
    check_floats("logits", logits)
    if logits.dim() == 0:
        raise ValueError("logits must have shape (..., C), got ()")
    check_indices("target", target)
    if target.shape != logits.shape[:-1]:
        raise ValueError(
            f"target must have shape {tuple(logits.shape[:-1])}, got {tuple(target.shape)}; the "
            "classes of logits come last"
        )
    check_same_device(logits=logits, target=target)
    rows = logits.reshape(target.numel(), logits.shape[-1])
    probabilities = rows.softmax(1, dtype=wide_type(logits.dtype))
    ignore_index = as_count("ignore_index", ignore_index, ANY_SIGN)
    has_kernel = logits.is_cuda and logits.dtype != torch.float64
    return (_loss if has_kernel else reference.lovasz)(
        probabilities, target.flatten(), ignore_index
    )[0]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[1])


def _backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, None, None]:
    return None if grad is None else grad * ctx.saved_tensors[0], None, None


_loss = define(
    "lovasz(Tensor probabilities, Tensor target, int ignore_index) -> (Tensor, Tensor)",
    library="lovasz",
    reference=reference.lovasz,
    fake=lambda values, *_: (values.new_empty(()), values.new_empty(values.shape)),
    backward=_backward,
    setup_context=_save,
)
