"""What every local layer does around its own arithmetic."""

import torch
from torch import Tensor, nn

from layerzoo.nn._checks import check_local_inputs, first_weight
from layerzoo.nn._ragged import rows_within
from layerzoo.ops import gather_neighbors
from layerzoo.ops._checks import as_count
from layerzoo.ops._packed import refuse_lengths


class LocalLayer(nn.Module):
    """Subclasses define `_convolve` on a padded batch, in which a row of -1 may be padding."""

    def __init__(self, in_channels: int, out_channels: int, k: int) -> None:
        super().__init__()
        self.in_channels = as_count("in_channels", in_channels, 1)
        self.out_channels = as_count("out_channels", out_channels, 1)
        self.k = as_count("k", k, 1)

    def forward(
        self, points: Tensor, features: Tensor, index: Tensor, *, lengths: Tensor | None = None
    ) -> Tensor:
        """Gives each point `out_channels` features from those of its neighbours.

        A point whose slots are all empty stays out of the batch's statistics.

        Args:
            points: (B, N, 3), or packed (P, 3).
            features: (B, N, in_channels), or (P, in_channels).
            index: (B, N, k), or (P, k) with rows of the packed batch.
            lengths: (B,). Rows past them affect nothing, whatever they hold, and give 0.
        """
        check_local_inputs(points, features, index, self.in_channels, first_weight(self))
        if points.dim() == 2:
            refuse_lengths(lengths=lengths)
            return self._convolve(points[None], features[None], index[None]).squeeze(0)
        if lengths is None:
            return self._convolve(points, features, index)
        real = rows_within("lengths", lengths, points).unsqueeze(2)
        is_padding = (index >= lengths.view(-1, 1, 1)) & (index < points.shape[1])
        index = index.where(real & ~is_padding, -1)
        return self._convolve(points.where(real, 0), features.where(real, 0), index).where(real, 0)

    def _convolve(self, points: Tensor, features: Tensor, index: Tensor) -> Tensor:
        raise NotImplementedError

    def extra_repr(self) -> str:
        return f"k={self.k}"


def without_padding(features: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
    """Which points have a neighbour, and features whose other rows can't put NaN in a gradient."""
    counted = (index >= 0).any(dim=-1)
    return counted, features.where(counted.unsqueeze(-1) | torch.isfinite(features), 0)


def max_of_slots(values: Tensor, filled: Tensor) -> Tensor:
    """Of (B, N, k, C) values over the slots that are `filled`, or 0 if there are none."""
    largest = values.where(filled.unsqueeze(3), -torch.inf).max(dim=2).values
    return largest.where(filled.any(dim=2, keepdim=True), 0)


def max_with_encoding(features: Tensor, index: Tensor, points: Tensor, encode: nn.Module) -> Tensor:
    """`max_j features[j] + encode(points[j] - points[i])`, with a call of `encode` on all slots."""
    filled = index >= 0
    offsets = (gather_neighbors(points, index) - points.unsqueeze(2)).where(filled.unsqueeze(3), 0)
    return max_of_slots(
        gather_neighbors(features, index) + encode(offsets.to(features.dtype)), filled
    )
