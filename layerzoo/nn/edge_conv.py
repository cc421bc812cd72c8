"""DGCNN's edge convolution, computed without a tensor of edges."""

import torch
from torch import Tensor

from layerzoo.nn import _eager, _fused_norm
from layerzoo.nn._choices import Activation, Norm, build_activation, build_norm
from layerzoo.nn._local_layer import LocalLayer, max_of_slots
from layerzoo.nn._shared_mlp import compute_dtype, precise_linear
from layerzoo.nn._units import unit_of
from layerzoo.nn.batch_norm_act import normalize
from layerzoo.ops import gather_neighbors
from layerzoo.ops._checks import as_number

_MOST_SLOTS = torch.iinfo(torch.int16).max


class EdgeConv(LocalLayer):
    """`max_j activation(norm(linear([f_j - f_i, f_i])))` over each point's neighbours `j`.

    BatchNorm's statistics are taken over all edges. Empty slots count nowhere, and a point with no
    neighbour gives 0.

    Args:
        in_channels: width of the input features.
        out_channels: width of the result.
        k: neighbours per point. No weight depends on it, so `index` may have another number.
        negative_slope: of the activation `"leaky_relu"`.
        norm: a name such as `"layer_norm"`, a class that takes the width, or None.
        activation: a name in `torch.nn`, a module, a function or None.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        k: int,
        *,
        negative_slope: float = 0.2,
        norm: Norm = "batch_norm",
        activation: Activation = "leaky_relu",
    ) -> None:
        super().__init__(in_channels, out_channels, k)
        self.negative_slope = as_number("negative_slope", negative_slope, 0)
        self.linear = torch.nn.Linear(2 * in_channels, out_channels, bias=False)
        self.norm = build_norm(norm, out_channels)
        self.activation = build_activation(activation, self.negative_slope)

    def _convolve(self, points: Tensor, features: Tensor, index: Tensor) -> Tensor:
        if not 1 <= index.shape[2] <= _MOST_SLOTS:
            raise ValueError(f"index must have 1 to {_MOST_SLOTS} slots, got {index.shape[2]}")
        children = self._modules
        unit = unit_of(children["linear"], children["norm"], children["activation"])
        if unit is None:
            return self._call_children(features, index)
        options = (torch.are_deterministic_algorithms_enabled(),)
        job = _eager.Job(
            (features, index), (unit,), features.dtype, compute_dtype(features), options
        )
        return _eager.run(_EDGE_CONV, job, index.shape)

    def _call_children(self, features: Tensor, index: Tensor) -> Tensor:
        filled = index >= 0
        own = features.unsqueeze(2).where(filled.unsqueeze(3), 0)
        edges = self.linear(torch.cat([gather_neighbors(features, index) - own, own], dim=3))
        return max_of_slots(normalize(edges, self.norm, self.activation, None, filled), filled)


def _compose(job: _eager.Job) -> Tensor:
    (features, index), (unit,) = job.inputs, job.units
    # An edge is u_j + v_i, so the linear map runs once a point.
    difference, own = unit.weight.chunk(2, dim=1)
    uv = precise_linear(features, torch.cat([difference, own - difference]))
    return _fused_norm.pool_edges(uv, index, unit).to(job.result_dtype)


_EDGE_CONV = _eager.Layer(1, _compose)
