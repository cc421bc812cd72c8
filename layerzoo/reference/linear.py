"""Linear maps in the type of their rows, whatever that of the parameters."""

import torch
import torch.nn.functional as F
from torch import Tensor


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(rows, weight.to(rows.dtype), None if bias is None else bias.to(rows.dtype))


def linear_backward(
    grad: Tensor, rows: Tensor, weight: Tensor, needs_rows: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """For the rows (none of them unless needed), the weight and the bias."""
    grad_rows = (grad if needs_rows else grad[:0]) @ weight.to(grad.dtype)
    return grad_rows, (grad.T @ rows).to(weight.dtype), grad.sum(0).to(weight.dtype)


def feed_forward(
    rows: Tensor,
    first: Tensor,
    first_bias: Tensor,
    second: Tensor,
    second_bias: Tensor,
    residual: Tensor,
    scale: Tensor | None,
) -> Tensor:
    branch = linear(F.gelu(linear(rows, first, first_bias)), second, second_bias)
    return add_scaled(residual, branch, scale)


def feed_forward_backward(
    grad: Tensor,
    rows: Tensor,
    first: Tensor,
    first_bias: Tensor,
    second: Tensor,
    scale: Tensor | None,
) -> tuple[Tensor, ...]:
    """For the rows and the four parameters."""
    grad = grad if scale is None else grad * scale[:, None]
    hidden = linear(rows, first, first_bias)
    upstream, *of_second = linear_backward(grad, F.gelu(hidden), second, True)
    grad_hidden = torch.ops.aten.gelu_backward(upstream, hidden)
    return *linear_backward(grad_hidden, rows, first, True), *of_second


def add_scaled(rows: Tensor, branch: Tensor, scale: Tensor | None) -> Tensor:
    return rows + branch if scale is None else torch.addcmul(rows, branch, scale[:, None])
