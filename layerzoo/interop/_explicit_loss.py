"""Losses whose gradient is computed by hand, along with their value."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from layerzoo.interop._arguments import Signature, call


def explicit_loss(function: Callable[..., tuple[Tensor, Any]]) -> Callable[..., Tensor]:
    """Turns a function that returns `(value, gradient)` into a loss for any optimizer.

    `value` is a scalar tensor. `gradient` belongs to the first input, or is a tuple with one
    gradient or None per input; inputs past those get none. The function runs outside autograd
    and autocast, and gets half types as float32, so that its gradient can't underflow before a
    loss scale reaches it. Differentiating the loss twice raises an error.
    """
    signature = Signature(function)
    name = signature.function_name
    node: Any = type(name, (_AttachGradients,), {})

    @functools.wraps(function, updated=())
    def loss(*args: Any, **kwargs: Any) -> Tensor:
        values, keywords = signature.flatten(args, kwargs)
        values = [_widen(value) for value in values]
        detached = [v.detach() if isinstance(v, Tensor) else v for v in values]
        on_cuda = any(isinstance(value, Tensor) and value.is_cuda for value in values)
        with torch.no_grad(), torch.autocast("cuda" if on_cuda else "cpu", enabled=False):
            value, returned = _split_result(call(function, detached, keywords), name)
        gradients = signature.check_gradients(returned, values, keywords)
        pairs = [(v, g) for v, g in zip(values, gradients, strict=False) if g is not None]
        return node.apply(name, value, [g for _, g in pairs], *[v for v, _ in pairs])

    # The lazy form of torch.compiler.disable, which would import Dynamo at once.
    return torch._disable_dynamo(loss)


def _widen(value: Any) -> Any:
    is_half = isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)
    return value.float() if is_half else value


def _split_result(result: Any, name: str) -> tuple[Tensor, Any]:
    if not isinstance(result, (tuple, list)) or len(result) != 2 or result[1] is None:
        raise TypeError(
            f"{name} must return (value, gradient), or (value, (gradient, gradient, ...)) "
            "for several inputs"
        )
    value, gradients = result
    if not isinstance(value, Tensor) or not value.is_floating_point():
        got = value.dtype if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(f"{name}: the value must be a floating tensor, got {got}")
    if value.dim() != 0:
        raise ValueError(
            f"{name}: the value must be a scalar, got shape {tuple(value.shape)}; "
            "reduce it with .mean() or .sum(), and scale the gradient to match"
        )
    return value, gradients


class _AttachGradients(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, name: str, value: Tensor, gradients: list[Tensor], *inputs: Tensor
    ) -> Tensor:
        ctx.loss_name = name
        ctx.save_for_backward(*gradients, *inputs)
        return value.clone()  # Fresh, so that `loss /= steps` is allowed.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        gradients, inputs = saved[: len(saved) // 2], saved[len(saved) // 2 :]
        if torch.is_grad_enabled():
            gradients = [_NoDerivative.apply(ctx.loss_name, g, *inputs) for g in gradients]
        return None, None, None, *(grad * gradient for gradient in gradients)


class _NoDerivative(torch.autograd.Function):
    """Ties a gradient to the inputs it depends on, so that it can't pass for a constant."""

    @staticmethod
    def forward(ctx: Any, name: str, gradient: Tensor, *inputs: Tensor) -> Tensor:
        ctx.loss_name = name
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        raise RuntimeError(
            f"{ctx.loss_name} is an explicit_loss, which can't be differentiated twice; write it "
            "with torch ops, or as an array_op whose gradient function is differentiable"
        )
