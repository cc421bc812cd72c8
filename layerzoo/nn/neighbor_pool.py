"""A per-point MLP with a position encoding, pooled over neighbours."""

from torch import Tensor, nn

from layerzoo.nn import _fused_norm
from layerzoo.nn._choices import Activation, Norm, build_activation, build_norm
from layerzoo.nn._fusing import BATCH_NORMS, is_stock
from layerzoo.nn._local_layer import LocalLayer, max_with_encoding, without_padding
from layerzoo.nn._shared_mlp import LinearNorm
from layerzoo.nn.batch_norm_act import normalize
from layerzoo.ops._checks import wide_type
from layerzoo.ops._offset_max import max_with_offsets


class _PointMlp(nn.Sequential):
    def forward(self, input: Tensor, counted: Tensor | None = None) -> Tensor:
        for module in self:
            input = module(input, counted) if isinstance(module, LinearNorm) else module(input)
        return input


class NeighborPool(LocalLayer):
    """`activation(norm(max_j (mlp(f_j) + position(p_j - p_i))))` over each point's neighbours `j`.

    `mlp` is linear, norm, activation, linear, and runs once a point; `position` is linear. The
    statistics are taken over the points that have a neighbour. One with none pools to 0.

    Args:
        in_channels: width of the input features.
        out_channels: width of the result.
        k: neighbours per point. No weight depends on it, so `index` may have another number.
        norm: in `mlp` and of the result, as in `EdgeConv`.
        activation: likewise.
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
        self.mlp = _PointMlp(
            LinearNorm(in_channels, out_channels, activation, norm),
            nn.Linear(out_channels, out_channels, bias=False),
        )
        self.position = nn.Linear(3, out_channels, bias=False)
        self.norm = build_norm(norm, out_channels)
        self.activation = build_activation(activation)
        # Neighbours are about a tenth of an object apart, while the features have unit variance.
        nn.init.normal_(self.position.weight, std=5.0)

    def _convolve(self, points: Tensor, features: Tensor, index: Tensor) -> Tensor:
        counted, features = without_padding(features, index)
        mlp, position = self.mlp, self.position
        hidden = mlp(features, counted) if isinstance(mlp, _PointMlp) else mlp(features)
        if is_stock(position, nn.Linear) and position.bias is None:
            weight = position.weight.to(wide_type(hidden.dtype))
            pooled = max_with_offsets(hidden, index, points, weight)
        else:
            pooled = max_with_encoding(hidden, index, points, position)
        if is_stock(self.norm, *BATCH_NORMS):
            _fused_norm.refuse_single_row(self.norm, counted.shape)
        return normalize(pooled, self.norm, self.activation, None, counted)
