"""The module over cross_entropy."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from layerzoo.ops import cross_entropy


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
        if isinstance(weight, str):
            raise TypeError(f"weight must hold a number for each class, got {weight!r}")
        if weight is not None and not isinstance(weight, Tensor):
            weight = torch.tensor([float(value) for value in weight])
        self.register_buffer("weight", weight)
        self.ignore_index = ignore_index
        self.label_smoothing = label_smoothing
        self.focal_gamma = focal_gamma
        self.reduction = reduction
        self.dim = dim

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
