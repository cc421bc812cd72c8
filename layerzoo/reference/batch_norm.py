"""The steps of the fused BatchNorm layers, in plain PyTorch.

csrc/fused_layers/fused_layers.h defines the steps and their arguments.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from layerzoo.reference.batch_norm_act import moments as _moments
from layerzoo.reference.common import widen
from layerzoo.reference.gather import gather_neighbors

PIECE = 64
"""Rows of a group that are pooled together; the same as in csrc/fused_layers/fused_layers.h."""


class _Norm(NamedTuple):
    moments: Tensor
    weight: Tensor
    bias: Tensor
    eps: float
    slope: float
    process_group: str = ""

    def standardize(self, y: Tensor) -> Tensor:
        return (y - self.moments[0]) * (self.moments[1] + self.eps).rsqrt()

    def activate(self, y: Tensor) -> Tensor:
        return F.leaky_relu(self.standardize(y) * self.weight + self.bias, self.slope)

    def gate(self, grad: Tensor, y: Tensor) -> Tensor:
        """The gradient before the activation."""
        positive = self.standardize(y) * self.weight + self.bias > 0
        return torch.where(positive, widen(grad), self.slope * widen(grad))

    def sums(self, gated: Tensor, y: Tensor) -> Tensor:
        terms = torch.stack([gated, gated * self.standardize(y)])
        return terms.sum(tuple(range(1, terms.dim() - 1)))

    def backward(self, gated: Tensor, y: Tensor, sums: Tensor | None) -> Tensor:
        if sums is not None:
            gated = gated - (sums[0] + sums[1] * self.standardize(y)) / self.moments[3].clamp(min=1)
        return gated * self.weight * (self.moments[1] + self.eps).rsqrt()


def _joined(grad: Tensor) -> Tensor:
    """`flatten(1, 2)`, for which `jacobian(..., vectorize=True)` has no rule."""
    return grad.reshape(grad.shape[0], grad.shape[1] * grad.shape[2], grad.shape[3])


def _extremes(y: Tensor, present: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Along dim -2, the values that stay largest through the norm, and their slots."""
    slot = (y * weight.sign()).where(present, -torch.inf).argmax(-2, keepdim=True)
    return y.gather(-2, slot).squeeze(-2), slot.squeeze(-2).short()


def _at_slots(values: Tensor, slot: Tensor, slots: int) -> Tensor:
    """Adds a dim -2 of `slots` entries, with each value at its slot and zeros elsewhere."""
    chosen = slot.unsqueeze(-2) == torch.arange(slots, device=slot.device).unsqueeze(-1)
    return values.unsqueeze(-2).where(chosen, 0)


def _rows(
    x: Tensor, index: Tensor | None, offsets: Tensor | None, offset_weight: Tensor | None
) -> Tensor:
    if offsets is None or offset_weight is None:
        return widen(x)
    y = (offsets.unsqueeze(-2) * offset_weight).sum(-1)
    if x.shape[1] == 0:
        return y
    return y + (x if index is None else gather_neighbors(x, index))


def rows_moments(
    x: Tensor, index: Tensor | None, offsets: Tensor | None, offset_weight: Tensor | None
) -> Tensor:
    return _moments(_rows(x, index, offsets, offset_weight))


def rows_apply(
    x: Tensor,
    index: Tensor | None,
    offsets: Tensor | None,
    offset_weight: Tensor | None,
    *norm: Any,
) -> Tensor:
    return _Norm(*norm).activate(_rows(x, index, offsets, offset_weight)).to(x.dtype)


def rows_sums(
    grad: Tensor,
    x: Tensor,
    index: Tensor | None,
    offsets: Tensor | None,
    offset_weight: Tensor | None,
    *norm: Any,
) -> Tensor:
    y = _rows(x, index, offsets, offset_weight)
    return _Norm(*norm).sums(_Norm(*norm).gate(grad, y), y)


def rows_backward(
    grad: Tensor,
    sums: Tensor | None,
    keep_rows: bool,
    x: Tensor,
    index: Tensor | None,
    offsets: Tensor | None,
    offset_weight: Tensor | None,
    *norm: Any,
) -> tuple[Tensor, Tensor]:
    y = _rows(x, index, offsets, offset_weight)
    grad_y = _Norm(*norm).backward(_Norm(*norm).gate(grad, y), y, sums)
    offsets = y[..., :0] if offsets is None else offsets
    grad_weight = (offsets.unsqueeze(-1) * grad_y.unsqueeze(-2)).sum((0, 1))
    return (grad_y if keep_rows else grad_y[:, :0]).to(x.dtype), grad_weight


def _pieces(x: Tensor) -> Tensor:
    """(R, K, C) as (R, pieces, PIECE, C), padded with zeros."""
    return F.pad(x, (0, 0, 0, -x.shape[1] % PIECE)).unflatten(1, (-1, PIECE))


def _projected(x: Tensor, projection: Tensor | None) -> Tensor:
    return x if projection is None else F.linear(x, projection)


def pool_moments(x: Tensor, projection: Tensor | None, weight: Tensor) -> tuple[Tensor, ...]:
    y = _projected(x, projection)
    present = _pieces(y.new_ones(1, y.shape[1], 1)) > 0
    return _moments(widen(y)), *_extremes(_pieces(y), present, weight)


def pool_apply(
    x: Tensor, projection: Tensor | None, best: Tensor, slot: Tensor, with_mean: bool, *norm: Any
) -> tuple[Tensor, Tensor]:
    activate = _Norm(*norm).activate
    averaged = _projected(x, projection) if with_mean else best[:, :0]
    return activate(best).to(x.dtype), _pieces(activate(averaged)).sum(2) / x.shape[1]


def _pool_gradient(grad_max: Tensor, grad_mean: Tensor | None, slot: Tensor, size: int) -> Tensor:
    grad = _at_slots(widen(grad_max), slot, PIECE)
    if grad_mean is not None:
        grad = grad + grad_mean.unsqueeze(-2) / size
    return _joined(grad).narrow(1, 0, size)


def pool_sums(
    grad_max: Tensor,
    grad_mean: Tensor | None,
    x: Tensor,
    projection: Tensor | None,
    best: Tensor,
    slot: Tensor,
    *norm: Any,
) -> Tensor:
    grad = _pool_gradient(grad_max, grad_mean, slot, x.shape[1])
    return rows_sums(grad, _projected(x, projection), None, None, None, *norm)


def pool_backward(
    grad_max: Tensor,
    grad_mean: Tensor | None,
    sums: Tensor | None,
    x: Tensor,
    projection: Tensor | None,
    best: Tensor,
    slot: Tensor,
    *norm: Any,
) -> Tensor:
    grad = _pool_gradient(grad_max, grad_mean, slot, x.shape[1])
    return rows_backward(grad, sums, True, _projected(x, projection), None, None, None, *norm)[0]


def _edges(uv: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
    u, v = widen(uv).chunk(2, dim=-1)
    return gather_neighbors(u, index) + v.unsqueeze(2), (index >= 0).unsqueeze(-1)


def edge_moments(
    uv: Tensor, index: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    y, present = _edges(uv, index)
    best, slot = _extremes(y, present, weight)
    degree = present.sum(2, dtype=torch.int32)
    mean = y.where(present, 0).sum(2) / degree.clamp(min=1)
    best = best.where(degree > 0, 0).to(uv.dtype)
    return _moments(y, present), best, slot, mean.to(uv.dtype), degree.squeeze(-1)


def winning_edges(uv: Tensor, index: Tensor, slot: Tensor) -> Tensor:
    """The `best` of `edge_moments`, as a function of `uv`."""
    y, present = _edges(uv, index)
    return y.where(present, 0).gather(2, slot.long().unsqueeze(2)).squeeze(2)


def edge_apply(
    uv: Tensor, index: Tensor, best: Tensor, slot: Tensor, mean: Tensor, degree: Tensor, *norm: Any
) -> Tensor:
    return rows_apply(best, None, None, None, *norm).where(degree.unsqueeze(-1) > 0, 0)


def edge_sums(grad: Tensor, uv: Tensor, best: Tensor, degree: Tensor, *norm: Any) -> Tensor:
    return rows_sums(grad.where(degree.unsqueeze(-1) > 0, 0), best, None, None, None, *norm)


def edge_backward(
    grad: Tensor,
    sums: Tensor | None,
    uv: Tensor,
    index: Tensor,
    best: Tensor,
    slot: Tensor,
    mean: Tensor,
    degree: Tensor,
    deterministic: bool,
    *norm: Any,
) -> Tensor:
    y, present = _edges(uv, index)
    gated = _at_slots(_Norm(*norm).gate(grad, widen(best)), slot, index.shape[2])
    grad_y = _Norm(*norm).backward(gated, y, sums).where(present, 0)
    target = index.long().clamp(min=0).unsqueeze(-1).expand_as(y).flatten(1, 2)
    grad_v = grad_y.sum(2)
    grad_u = torch.zeros_like(grad_v).scatter_add(1, target, _joined(grad_y))
    return torch.cat([grad_u, grad_v], dim=-1).to(uv.dtype)
