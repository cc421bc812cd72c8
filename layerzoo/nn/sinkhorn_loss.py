"""The module over sinkhorn_divergence."""

from torch import Tensor, nn

from layerzoo.ops import sinkhorn_divergence
from layerzoo.ops._checks import REDUCTIONS, check_choice
from layerzoo.ops.sinkhorn import checked_schedule


class SinkhornLoss(nn.Module):
    """The blurred cost of moving one cloud onto another; see `ops.sinkhorn_divergence`."""

    def __init__(
        self, *, blur: float = 0.05, scaling: float = 0.5, reduction: str = "mean"
    ) -> None:
        super().__init__()
        check_choice("reduction", reduction, REDUCTIONS)
        self.blur, self.scaling = checked_schedule(blur, scaling)
        self.reduction = reduction

    def forward(
        self,
        x: Tensor,
        y: Tensor,
        *,
        x_lengths: Tensor | None = None,
        y_lengths: Tensor | None = None,
        x_offsets: Tensor | None = None,
        y_offsets: Tensor | None = None,
    ) -> Tensor:
        return sinkhorn_divergence(
            x,
            y,
            blur=self.blur,
            scaling=self.scaling,
            x_lengths=x_lengths,
            y_lengths=y_lengths,
            x_offsets=x_offsets,
            y_offsets=y_offsets,
            reduction=self.reduction,
        )

    def extra_repr(self) -> str:
        return f"blur={self.blur}, scaling={self.scaling}, reduction={self.reduction!r}"
