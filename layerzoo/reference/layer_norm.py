"""LayerNorm with a sum before or after it. Rows keep their type."""

import torch
import torch.nn.functional as F
from torch import Tensor

from layerzoo.reference.common import widen
from layerzoo.reference.linear import add_scaled


def layer_norm_add(
    rows: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor, eps: float
) -> Tensor:
    standard = F.layer_norm(widen(rows), weight.shape, eps=eps)
    # Apart, as torch's CPU kernel sums their gradients row by row, and drifts over a whole scene.
    result = torch.addcmul(bias.to(standard.dtype), standard, weight.to(standard.dtype))
    return (result if residual is None else result + residual).to(rows.dtype)


def add_layer_norm(
    rows: Tensor, branch: Tensor, scale: Tensor | None, weight: Tensor, bias: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    total = add_scaled(rows, branch, scale).to(rows.dtype)
    return total, layer_norm_add(total, None, weight, bias, eps)


def layer_norm_backward(
    grad_result: Tensor,
    grad_sum: Tensor | None,
    rows: Tensor,
    scale: Tensor | None,
    weight: Tensor,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For the rows, the branch (none of its rows without a scale), the weight and the bias."""
    centred = widen(rows) - widen(rows).mean(1, keepdim=True)
    factor = (centred.square().mean(1, keepdim=True) + eps).rsqrt()
    standard, upstream = centred * factor, widen(grad_result)
    grad = upstream * weight
    tilt = (grad * standard).mean(1, keepdim=True)
    grad = factor * (grad - grad.mean(1, keepdim=True) - standard * tilt)
    if grad_sum is not None:
        grad = grad + grad_sum
    grad_branch = grad[:0] if scale is None else grad * scale[:, None]
    grad_weight = (upstream * standard).sum(0)
    return grad.to(rows.dtype), grad_branch.to(rows.dtype), grad_weight, upstream.sum(0)
