"""The private ops under `BatchNormAct`; csrc/batch_norm_act defines them.

`train` is `moments`, the update of the running statistics and `apply` in one call. Apart, they
change no tensor, which suits a compiler, and ranks can exchange their moments in between. `apply`
carries the whole gradient, including the part that flows through the batch's moments.
"""

from typing import Any

import torch
from torch import Tensor

from layerzoo.ops._checks import wide_type
from layerzoo.ops._registry import define, refuse_second_derivative
from layerzoo.reference import batch_norm_act as reference

_INPUTS = "Tensor x, Tensor? residual, Tensor? counted, Tensor? weight, Tensor? bias"
_MOMENTS = "Tensor? moments, Tensor? mean, Tensor? variance"
_RUNNING = "Tensor(a!)? mean, Tensor(b!)? variance, Tensor(c!)? batches, float momentum"
_SETTINGS = "float eps, float slope, bool is_gelu"

refuse_shared_twice = refuse_second_derivative("a SyncBatchNorm on several ranks")


def sum_over_ranks(values: Tensor, process_group: str) -> Tensor:
    collectives = torch.ops._c10d_functional
    return collectives.wait_tensor(collectives.all_reduce(values, "sum", process_group))


def _fake_moments(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(4, x.shape[-1], dtype=wide_type(x.dtype))


def _fake_gradient(
    grad: Tensor, shared_sums: Any, needs_x: bool, x: Tensor, residual: Tensor | None, *_: Any
) -> tuple[Tensor, ...]:
    rows = [x.new_empty(x.shape if needed else 0) for needed in (needs_x, residual is not None)]
    return *rows, *(x.new_empty(x.shape[-1], dtype=wide_type(x.dtype)) for _ in range(2))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, residual, *tensors, eps, slope, is_gelu, ctx.process_group = inputs
    if residual is not None and not is_gelu:
        # The result tells the gate, and the next layer keeps it anyway.
        residual = None if slope == 1 else output
    ctx.settings = eps, slope, is_gelu
    ctx.save_for_backward(x, residual, *tensors)


def _save_training(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    _save(ctx, (*inputs[:5], output[1], None, None, *inputs[9:], ""), output[0])


def gradients(
    grad: Tensor, needs_x: bool, inputs: tuple[Any, ...], process_group: str = ""
) -> tuple[Tensor, ...]:
    """Of x, residual, weight and bias. `inputs` are those of the `gradient` step, from `x` on."""
    if torch.is_grad_enabled() and not process_group:  # This gradient will be differentiated.
        batch = None if inputs[5] is None else reference.moments(inputs[0], inputs[2])
        with_batch: Any = (*inputs[:5], batch, *inputs[6:])
        return reference.gradient(grad, None, needs_x, *with_batch)
    if not process_group:
        return _gradient(grad, None, needs_x, *inputs)
    # Every rank joins the exchange, whether or not it needs the result.
    found = _gradient(grad, None, False, *inputs)
    shared = sum_over_ranks(torch.stack([found[3], found[2]]), process_group)
    return _gradient(grad, shared, True, *inputs) if needs_x else found


def _backward(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 12
    saved = ctx.saved_tensors
    needs_x, needs_residual, _, needs_weight, needs_bias = ctx.needs_input_grad[:5]
    grad_x, gated, grad_weight, grad_bias = gradients(
        grad, needs_x, (*saved, *ctx.settings), ctx.process_group
    )
    return (
        grad_x if needs_x else None,
        (grad if saved[1] is None else gated) if needs_residual else None,
        None,
        grad_weight if needs_weight else None,
        grad_bias if needs_bias else None,
        *(None,) * 7,
    )


moments = define(
    "_norm_act_moments(Tensor x, Tensor? counted) -> Tensor",
    library="batch_norm_act",
    reference=reference.moments,
    fake=_fake_moments,
)
apply = define(
    f"_norm_act_apply({_INPUTS}, {_MOMENTS}, {_SETTINGS}, str process_group) -> Tensor",
    library="batch_norm_act",
    reference=reference.apply,
    fake=lambda x, *_: x.new_empty(x.shape),
    backward=_backward,
    setup_context=_save,
)
train = define(
    f"_norm_act_train({_INPUTS}, {_RUNNING}, {_SETTINGS}) -> (Tensor, Tensor)",
    library="batch_norm_act",
    reference=reference.train,
    fake=lambda x, *_: (x.new_empty(x.shape), _fake_moments(x)),
    backward=_backward,
    setup_context=_save_training,
)
_gradient = define(
    f"_norm_act_gradient(Tensor grad, Tensor? shared_sums, bool needs_x, {_INPUTS}, {_MOMENTS}, "
    f"{_SETTINGS}) -> (Tensor, Tensor, Tensor, Tensor)",
    library="batch_norm_act",
    reference=reference.gradient,
    fake=_fake_gradient,
    backward=refuse_shared_twice,
)
