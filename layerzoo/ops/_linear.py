"""Linear maps of rows whose number changes at every step; csrc/linear says why they have kernels.

Rows are (R, C), in the type that the products run in.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from layerzoo.ops._registry import define, refuse_second_derivative
from layerzoo.ops._transforms import is_transformed
from layerzoo.reference import linear as reference

_HALF_TYPES = torch.float16, torch.bfloat16


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return (_linear if has_kernel(rows, weight) else reference.linear)(rows, weight, bias)


def linear_gradients(grad: Tensor, rows: Tensor, weight: Tensor, needs_rows: bool) -> Any:
    """Of the rows, the weight and the bias, in a backward pass that isn't recorded."""
    gradient = _linear_gradient if has_kernel(rows, weight) else reference.linear_backward
    return gradient(grad, rows, weight, needs_rows)


def feed_forward(rows: Tensor, *rest: Any) -> Tensor:
    """`residual + scale * linear(GELU(linear(rows)))`, with the arguments of its reference.

    The hidden rows would be half of a transformer block's memory, so the gradient makes them anew.
    `scale` is (R,) constants, or None.
    """
    if has_kernel(rows, rest[0]) and rows.shape[1] % 4 == 0:
        return _feed_forward(rows, *rest)
    return (reference.feed_forward if _is_traced() else _FeedForwardByTorch.apply)(rows, *rest)


def _is_traced() -> bool:
    """A compiler makes its own plan, and a transform needs torch's rules."""
    return torch.compiler.is_compiling() or is_transformed()


def has_kernel(rows: Tensor, weight: Tensor) -> bool:
    return (
        rows.is_cuda
        and rows.dtype in _HALF_TYPES
        and weight.dtype == torch.float32
        and not _is_traced()
        and _runs_ampere_to_hopper(rows.get_device())
    )


@functools.cache
def _runs_ampere_to_hopper(device: int) -> bool:
    """Such a card may also be running code for an older one, which only the library can tell."""
    if torch.cuda.get_device_capability(device)[0] not in (8, 9):
        return False
    weight = torch.empty(8, 8, dtype=torch.float32, device=torch.device("cuda", device))
    try:
        _linear(weight[:0].half(), weight, None)
    except RuntimeError as error:
        if "needs code for sm_80" in str(error):
            return False
        raise
    return True


def _save_linear(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])


def _backward_linear(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    needs_rows, _, needs_bias = ctx.needs_input_grad
    # Under create_graph=True autograd must see the formula, to differentiate it again.
    gradient = reference.linear_backward if torch.is_grad_enabled() else _linear_gradient
    rows, weight = ctx.saved_tensors
    to_rows, to_weight, to_bias = gradient(grad, rows, weight, needs_rows)
    return to_rows if needs_rows else None, to_weight, to_bias if needs_bias else None


def _save_feed_forward(ctx: Any, inputs: tuple[Any, ...], output: Tensor | None) -> None:
    ctx.save_for_backward(*inputs[:4], inputs[6])


def _feed_back(gradient: Callable[..., Any], ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *gradient(grad, *ctx.saved_tensors), grad, None


def _backward_feed_forward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    formula = reference.feed_forward_backward
    return _feed_back(formula if torch.is_grad_enabled() else _feed_forward_gradient, ctx, grad)


class _FeedForwardByTorch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        _save_feed_forward(ctx, inputs, None)
        return reference.feed_forward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _feed_back(reference.feed_forward_backward, ctx, grad)


def _fake_parameters(weight: Tensor) -> tuple[Tensor, Tensor]:
    return weight.new_empty(weight.shape), weight.new_empty(weight.shape[0])


_linear = define(
    "_linear(Tensor rows, Tensor weight, Tensor? bias) -> Tensor",
    library="linear",
    reference=reference.linear,
    fake=lambda rows, weight, _: rows.new_empty(rows.shape[0], weight.shape[0]),
    backward=_backward_linear,
    setup_context=_save_linear,
)
_linear_gradient = define(
    "_linear_backward(Tensor grad, Tensor rows, Tensor weight, bool needs_rows) "
    "-> (Tensor, Tensor, Tensor)",
    library="linear",
    reference=reference.linear_backward,
    fake=lambda _, rows, weight, needs_rows: (
        rows.new_empty(rows.shape[0] if needs_rows else 0, rows.shape[1]),
        *_fake_parameters(weight),
    ),
    backward=refuse_second_derivative("_linear_backward, called directly,"),
)
_LAYERS = "Tensor rows, Tensor first, Tensor first_bias, Tensor second"
_feed_forward = define(
    f"_feed_forward({_LAYERS}, Tensor second_bias, Tensor residual, Tensor? scale) -> Tensor",
    library="linear",
    reference=reference.feed_forward,
    fake=lambda rows, *_: rows.new_empty(rows.shape),
    backward=_backward_feed_forward,
    setup_context=_save_feed_forward,
)
_feed_forward_gradient = define(
    f"_feed_forward_backward(Tensor grad, {_LAYERS}, Tensor? scale) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    library="linear",
    reference=reference.feed_forward_backward,
    fake=lambda grad, rows, first, _, second, scale: (
        rows.new_empty(rows.shape),
        *_fake_parameters(first),
        *_fake_parameters(second),
    ),
    backward=refuse_second_derivative("_feed_forward_backward, called directly,"),
)
