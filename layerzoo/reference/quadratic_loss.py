"""The quadratic loss and its gradient in plain PyTorch."""

from torch import Tensor

from layerzoo.reference.common import widen


def quadratic_loss(input: Tensor, target: Tensor | None, scale: float, reduction: str) -> Tensor:
    losses = scale * _difference(input, target).square()
    if reduction == "none":
        return losses
    return losses.mean() if reduction == "mean" else losses.sum()


def quadratic_loss_backward(
    grad: Tensor, input: Tensor, target: Tensor | None, scale: float, reduction: str
) -> Tensor:
    if reduction == "mean":
        grad = grad / max(input.numel(), 1)
    return (2 * scale * grad * _difference(input, target)).to(input.dtype)


def _difference(input: Tensor, target: Tensor | None) -> Tensor:
    return widen(input) if target is None else widen(input) - widen(target)
