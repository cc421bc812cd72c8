"""The module over neighbor_fill."""

from torch import Tensor, nn

from layerzoo.ops import neighbor_fill


class NeighborFill(nn.Module):
    """Fills three (B, C, N) maps from a 1-based (B, M, K) table; see `ops.neighbor_fill`."""

    def forward(
        self, x: Tensor, y: Tensor, z: Tensor, neighbors: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        return neighbor_fill(x, y, z, neighbors)
