"""A local layer whose kernels are written in CuPy."""

import torch
from torch import Tensor, nn

from layerzoo.nn._choices import Activation, Norm, build_activation, build_norm
from layerzoo.nn._cupy_max import neighbor_max
from layerzoo.nn._fusing import is_stock
from layerzoo.nn._local_layer import LocalLayer, max_with_encoding, without_padding
from layerzoo.nn._shared_mlp import precise_linear
from layerzoo.nn.batch_norm_act import normalize
from layerzoo.ops._checks import wide_type


class CupyPool(LocalLayer):
    """`activation(norm(max_j(A f_j + B (p_j - p_i))))` over the neighbours j of each point i.

    The maximum and its gradient are array ops: CuPy kernels on a GPU, NumPy on the CPU. `k` is
    part of the local-layer contract; any number of neighbours works. `norm` and `activation` are as
    in `EdgeConv`.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        k: int,
        *,
        norm: Norm = "batch_norm",
        activation: Activation = "relu",
    ) -> None:
        super().__init__(in_channels, out_channels, k)
        self.from_features = nn.Linear(in_channels, out_channels, bias=False)
        self.from_points = nn.Linear(3, out_channels, bias=False)
        self.norm = build_norm(norm, out_channels)
        self.activation = build_activation(activation)

    def _convolve(self, points: Tensor, features: Tensor, index: Tensor) -> Tensor:
        counted, features = without_padding(features, index)
        projected = self.from_features(features)
        is_linear = is_stock(self.from_points, nn.Linear) and self.from_points.bias is None
        if is_linear and not torch.compiler.is_exporting():  # A program can't hold array code.
            position = _position(points, counted, self.from_points.weight)
            largest, winner = neighbor_max(projected + position, index)
            pooled = (largest - position).where(winner >= 0, 0).to(projected.dtype)
        else:
            pooled = max_with_encoding(projected, index, points, self.from_points)
        return normalize(pooled, self.norm, self.activation, None, counted)


def _position(points: Tensor, counted: Tensor, weight: Tensor) -> Tensor:
    """B p. That of a point is the same for all its neighbours, and is subtracted after the maximum.

    The difference cancels, so clouds are centred. A single one may be a whole packed batch, which
    has no common centre: that takes float64.
    """
    counted = counted.unsqueeze(2)
    points = points.where(counted | points.isfinite(), 0)
    if torch.compiler.is_compiling() or points.shape[0] == 1:
        return precise_linear(points.double(), weight)
    points = points.to(torch.promote_types(points.dtype, torch.float32))
    center = points.detach().where(counted, torch.nan).nanmean(dim=1, keepdim=True).nan_to_num()
    return precise_linear((points - center).to(wide_type(weight.dtype)), weight)
