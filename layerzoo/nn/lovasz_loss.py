"""The module over lovasz_softmax, alone or added to cross entropy."""

from collections.abc import Sequence

from torch import Tensor, nn

from layerzoo.nn.cross_entropy import CrossEntropyLoss
from layerzoo.ops import lovasz_softmax
from layerzoo.ops._checks import ANY_SIGN, as_count, as_number


class LovaszLoss(nn.Module):
    """A surrogate of 1 - mean IoU, classes last; see `ops.lovasz_softmax`."""

    def __init__(self, *, ignore_index: int = -100) -> None:
        super().__init__()
        self.ignore_index = as_count("ignore_index", ignore_index, ANY_SIGN)

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        return lovasz_softmax(logits, target, ignore_index=self.ignore_index)


class CrossEntropyLovaszLoss(nn.Module):
    """Cross entropy + `lovasz_weight` * Lovász, as `loss=cross_entropy_lovasz` has it.

    `weight` and `label_smoothing` act on the cross entropy. With no target left, the sum is 0.
    """

    def __init__(
        self,
        *,
        weight: Tensor | Sequence[float] | None = None,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        lovasz_weight: float = 1.0,
    ) -> None:
        super().__init__()
        self.cross_entropy = CrossEntropyLoss(
            weight=weight, ignore_index=ignore_index, label_smoothing=label_smoothing
        )
        self.lovasz = LovaszLoss(ignore_index=ignore_index)
        self.lovasz_weight = as_number("lovasz_weight", lovasz_weight, 0)

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        entropy = self.cross_entropy(logits, target)
        entropy = entropy.where((target != self.lovasz.ignore_index).any(), 0)
        return entropy.add(self.lovasz(logits, target), alpha=self.lovasz_weight)
