"""BatchNorm, a residual and an activation in plain PyTorch.

csrc/batch_norm_act/batch_norm_act.h defines the steps and their arguments.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layerzoo.reference.common import widen


def moments(x: Tensor, counted: Tensor | None = None) -> Tensor:
    """(4, C): the mean, variance, unbiased variance and number of the counted rows."""
    x = widen(x).reshape(-1, x.shape[-1])
    counted = torch.ones_like(x, dtype=torch.bool) if counted is None else counted.reshape(-1, 1)
    count = counted.expand_as(x).sum(0).to(x.dtype)
    mean = x.where(counted, 0).sum(0) / count.clamp(min=1)
    squares = (x - mean).where(counted, 0).square().sum(0)
    return torch.stack(
        [mean, squares / count.clamp(min=1), squares / (count - 1).clamp(min=1), count]
    )


@torch.no_grad()
def track(
    batch: Tensor, mean: Tensor, variance: Tensor, batches: Tensor, momentum: float | None
) -> None:
    """Moves running statistics towards a batch's moments, if it had two rows or more."""
    counts = batch[3, 0] > 1
    batches.add_(counts)
    share = 1 / batches.clamp(min=1).to(batch.dtype) if momentum is None else momentum
    for running, value in ((mean, batch[0]), (variance, batch[2])):
        running.add_(((value - running) * share).where(counts, 0))


def normalize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Any, variance: Any, eps: float
) -> Tensor:
    y = (widen(x) - mean) * (variance + eps).rsqrt()
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def activate(y: Tensor, slope: float, is_gelu: bool) -> Tensor:
    if is_gelu:
        return F.gelu(y)
    return y if slope == 1 else F.leaky_relu(y, slope) if slope else F.relu(y)


def apply(
    x: Tensor,
    residual: Tensor | None,
    counted: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    eps: float,
    slope: float,
    is_gelu: bool,
    process_group: str = "",
) -> Tensor:
    if batch is not None:
        mean, variance = batch[0], batch[1]
    y = normalize(x, weight, bias, mean, variance, eps)
    return activate(y if residual is None else y + residual, slope, is_gelu).to(x.dtype)


def train(
    x: Tensor,
    residual: Tensor | None,
    counted: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Any,
    batches: Any,
    momentum: float,
    *settings: Any,
) -> tuple[Tensor, Tensor]:
    batch = moments(x, counted)
    if mean is not None:
        track(batch, mean, variance, batches, momentum)
    return apply(x, residual, counted, weight, bias, batch, None, None, *settings), batch


def gradient(
    grad: Tensor,
    shared_sums: Tensor | None,
    needs_x: bool,
    x: Tensor,
    residual: Tensor | None,
    counted: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: Tensor | None,
    mean: Any,
    variance: Any,
    eps: float,
    slope: float,
    is_gelu: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Differentiable, so with `batch` made by `moments` it also gives higher derivatives."""
    if batch is not None:
        mean, variance = batch[0], batch[1]
    y, grad = normalize(x, weight, bias, mean, variance, eps), widen(grad)
    if is_gelu:
        y = y if residual is None else y + residual
        density = (-y * y / 2).exp() * (2 * torch.pi) ** -0.5
        gated = grad * (torch.special.ndtr(y) + y * density)
    else:
        gated = torch.where((y if residual is None else residual) <= 0, grad * slope, grad)
    standard = normalize(x, None, None, mean, variance, eps)
    if counted is not None:
        idle = ~counted.unsqueeze(-1) & ~standard.isfinite() & (grad == 0)
        gated, standard = gated.where(~idle, 0), standard.where(~idle, 0)
    sums = torch.stack([gated, gated * standard]).reshape(2, -1, x.shape[-1]).sum(1)
    grad_y = gated
    if batch is not None:
        shared = sums if shared_sums is None else shared_sums
        through_moments = (shared[0] + shared[1] * standard) / batch[3].clamp(min=1)
        if counted is not None:
            through_moments = through_moments.where(counted.unsqueeze(-1), 0)
        grad_y = gated - through_moments
    grad_x = normalize(grad_y, weight, None, 0, variance, eps).to(x.dtype)
    nothing = x.new_empty(0)
    grad_residual = nothing if residual is None else gated.to(x.dtype)
    return grad_x if needs_x else nothing, grad_residual, sums[1], sums[0]
