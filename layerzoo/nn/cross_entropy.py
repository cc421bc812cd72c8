"""The module over cross_entropy."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from layerzoo.ops import cross_entropy
from layerzoo.ops._checks import (
    ANY_SIGN,
    REDUCTIONS,
    as_count,
    as_list,
    as_number,
    check_choice,
    check_floats,
)


class CrossEntropyLoss(nn.Module):
    """Cross entropy or focal loss, classes last by default; see `ops.cross_entropy`."""

    weight: Tensor | None

    def __init__(
        self,
        *,
        weight: Tensor | Sequence[float] | None = None,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        focal_gamma: float = 0.0,
        reduction: str = "mean",
        dim: int = -1,
    ) -> None:
        super().__init__()
        check_choice("reduction", reduction, REDUCTIONS)
        if isinstance(weight, Tensor):
            check_floats("weight", weight, "C")
        elif weight is not None:
            weight = torch.tensor([float(value) for value in as_list("weight", weight)])
        self.register_buffer("weight", weight)
        self.ignore_index = as_count("ignore_index", ignore_index, ANY_SIGN)
        self.label_smoothing = as_number("label_smoothing", label_smoothing, 0, 1)
        self.focal_gamma = as_number("focal_gamma", focal_gamma, 0)
        self.reduction = reduction
        self.dim = as_count("dim", dim, ANY_SIGN)

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(
            logits,
            target,
            weight=self.weight,
            ignore_index=self.ignore_index,
            label_smoothing=self.label_smoothing,
            focal_gamma=self.focal_gamma,
            reduction=self.reduction,
            dim=self.dim,
        )

    def extra_repr(self) -> str:
        return f"label_smoothing={self.label_smoothing}, focal_gamma={self.focal_gamma}"
