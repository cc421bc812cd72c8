"""Linear map, BatchNorm and activation on channel-last rows: the unit the fused layers stack."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from layerzoo.nn import _fused_norm
from layerzoo.ops._checks import as_counts, as_number


class LinearNorm(nn.Module):
    """A linear map without bias, BatchNorm over all leading dimensions, then a leaky ReLU.

    A `slope` of 0 is ReLU, and 1 is no activation.
    """

    def __init__(self, in_channels: int, out_channels: int, slope: float = 0.0) -> None:
        super().__init__()
        self.linear = nn.Linear(in_channels, out_channels, bias=False)
        self.norm = nn.BatchNorm1d(out_channels)
        self.slope = check_slope(slope)

    def forward(self, x: Tensor) -> Tensor:
        return _fused_norm.activate(self.linear(x), self.norm, self.slope)

    def max_pool(self, x: Tensor) -> Tensor:
        """`self(x).max(dim=-2).values`, without the activations in between."""
        x = x.to(compute_dtype(x))
        projection = self.linear.weight.to(compute_dtype(self.linear.weight))
        return _fused_norm.pool(x, self.norm, self.slope, projection=projection)

    def max_mean_pool(self, x: Tensor) -> Tensor:
        """The max of `self(x)` over dim -2, joined with its mean."""
        return _fused_norm.pool(self.linear(x), self.norm, self.slope, with_mean=True)

    def extra_repr(self) -> str:
        return f"slope={self.slope}"


def shared_mlp(in_channels: int, channels: Sequence[int], last_slope: float = 0.0) -> nn.Sequential:
    """One `LinearNorm` for each width in `channels`."""
    *hidden, last = pairwise([in_channels, *as_counts("channels", channels)])
    return nn.Sequential(*(LinearNorm(*pair) for pair in hidden), LinearNorm(*last, last_slope))


def check_slope(slope: float) -> float:
    # Pooling before the activation is exact only if the activation never decreases.
    return as_number("negative_slope", slope, 0)


def compute_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which a linear map of `x` comes out."""
    device = x.device.type
    if x.dtype != torch.float64 and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return x.dtype


def precise_linear(x: Tensor, weight: Tensor) -> Tensor:
    """A linear map in the dtype of `x`, whatever autocast says.

    For terms that are subtracted from their neighbours' afterwards, such as those of coordinates.
    """
    with torch.autocast(x.device.type, enabled=False):
        return nn.functional.linear(x, weight.to(x.dtype))
