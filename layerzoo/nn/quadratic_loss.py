"""The module over quadratic_loss."""

from torch import Tensor, nn

from layerzoo.ops import quadratic_loss
from layerzoo.ops._checks import REDUCTIONS, as_number, check_choice


class QuadraticLoss(nn.Module):
    """`scale * (input - target)**2`; see `ops.quadratic_loss`."""

    def __init__(self, *, scale: float = 2.0, reduction: str = "mean") -> None:
        super().__init__()
        check_choice("reduction", reduction, REDUCTIONS)
        self.scale = as_number("scale", scale)
        self.reduction = reduction

    def forward(self, input: Tensor, target: Tensor | None = None) -> Tensor:
        return quadratic_loss(input, target, scale=self.scale, reduction=self.reduction)

    def extra_repr(self) -> str:
        return f"scale={self.scale}, reduction={self.reduction!r}"
