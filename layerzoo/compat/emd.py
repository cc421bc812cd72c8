"""Stands in for MSN's auction extension, which completion networks copy as `emd_module`."""

from torch import Tensor, nn

from layerzoo import ops
from layerzoo.ops._pairs import checked_pair
from layerzoo.ops.earth_movers import best_matching, warn_if_unproven

__all__ = ["emdModule"]

_TOLERANCE = 0.01


class emdModule(nn.Module):
    """Each point's partner in a one-to-one matching that costs at most 1% more than the best."""

    def forward(
        self, input1: Tensor, input2: Tensor, eps: float, iters: int
    ) -> tuple[Tensor, Tensor]:
        """Two (B, N, 3) clouds to squared distances (B, N) and int32 rows of `input2`.

        Only `input1` gets a gradient. `eps` and `iters` tell the original when to give up, and
        have no effect here.
        """
        x, y = checked_pair(input1, input2, None, None, "none")
        match, error = best_matching(x, y, _TOLERANCE)
        squared = (x - ops.gather_neighbors(y.detach(), match)).square().sum(dim=2)
        warn_if_unproven(error, _TOLERANCE)
        return squared, match.int()
