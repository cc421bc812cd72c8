"""A loss with a gradient worked out by hand."""

import torch
from torch import Tensor, nn

from layerzoo.interop import explicit_loss


@explicit_loss
def squared_hinge(logits: Tensor, labels: Tensor, margin: float) -> tuple[Tensor, Tensor]:
    """Asks for a logit above `margin` for the right class and below `-margin` for the others."""
    classes = torch.arange(logits.shape[1], device=logits.device)
    sign = torch.where(classes == labels[:, None], 1, -1)
    shortfall = (margin - sign * logits).relu()
    return shortfall.square().sum() / len(logits), -2 * sign * shortfall / len(logits)


class SquaredHingeLoss(nn.Module):
    def __init__(self, margin: float = 1.0) -> None:
        super().__init__()
        self.margin = margin

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        return squared_hinge(logits, labels, self.margin)
