"""The module over chamfer_distance."""

from torch import Tensor, nn

from layerzoo.ops import chamfer_distance
from layerzoo.ops._checks import REDUCTIONS, check_choice
from layerzoo.ops.chamfer import METRICS


class ChamferLoss(nn.Module):
    """Mean nearest distances in both directions; see `ops.chamfer_distance`."""

    def __init__(self, *, metric: str = "squared", reduction: str = "mean") -> None:
        super().__init__()
        check_choice("metric", metric, METRICS)
        check_choice("reduction", reduction, REDUCTIONS)
        self.metric = metric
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
        return chamfer_distance(
            x,
            y,
            metric=self.metric,
            x_lengths=x_lengths,
            y_lengths=y_lengths,
            x_offsets=x_offsets,
            y_offsets=y_offsets,
            reduction=self.reduction,
        )

    def extra_repr(self) -> str:
        return f"metric={self.metric!r}, reduction={self.reduction!r}"
