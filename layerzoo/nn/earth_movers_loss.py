"""The module over earth_movers_distance."""

from torch import Tensor, nn

from layerzoo.ops import earth_movers_distance
from layerzoo.ops._checks import REDUCTIONS, as_positive, check_choice


class EarthMoversLoss(nn.Module):
    """The mean distance under the best one-to-one matching; see `ops.earth_movers_distance`."""

    def __init__(self, *, tolerance: float = 0.01, reduction: str = "mean") -> None:
        super().__init__()
        check_choice("reduction", reduction, REDUCTIONS)
        self.tolerance = as_positive("tolerance", tolerance)
        self.reduction = reduction

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return earth_movers_distance(x, y, tolerance=self.tolerance, reduction=self.reduction)

    def extra_repr(self) -> str:
        return f"tolerance={self.tolerance}, reduction={self.reduction!r}"
