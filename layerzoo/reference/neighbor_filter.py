"""NeighborConv's filter and its gradients in plain PyTorch."""

import torch
from torch import Tensor

from layerzoo.reference.common import widen


def filter_neighbors(
    x: Tensor, y: Tensor, z: Tensor, offsets: Tensor, taps: Tensor, slopes: Tensor
) -> Tensor:
    filtered = _stacked(x, y, z, offsets) * _filters(offsets, taps, slopes)
    return filtered.mean(3).flatten(1, 2).to(x.dtype)


def filter_neighbors_backward(
    grad: Tensor, x: Tensor, y: Tensor, z: Tensor, offsets: Tensor, taps: Tensor, slopes: Tensor
) -> tuple[Tensor, ...]:
    """For all inputs but the offsets."""
    shares = _shares(grad, offsets)
    of_maps = (shares * _filters(offsets, taps, slopes)).reshape(x.shape[0], 3, *x.shape[1:])
    products = shares * _stacked(x, y, z, offsets)
    of_slopes = (products * offsets.unsqueeze(2)).sum((0, 4))
    return *of_maps.to(x.dtype).unbind(1), products.sum((0, 4)), of_slopes


def offsets_gradient(
    grad: Tensor, x: Tensor, y: Tensor, z: Tensor, offsets: Tensor, slopes: Tensor
) -> Tensor:
    return (_shares(grad, offsets) * _stacked(x, y, z, offsets) * slopes.unsqueeze(3)).sum(2)


# These give, or broadcast to, (B, 3, C, K, N).


def _stacked(x: Tensor, y: Tensor, z: Tensor, offsets: Tensor) -> Tensor:
    return widen(torch.stack([x, y, z], dim=1)).unflatten(3, offsets.shape[2:])


def _filters(offsets: Tensor, taps: Tensor, slopes: Tensor) -> Tensor:
    return taps.unsqueeze(3) + slopes.unsqueeze(3) * offsets.unsqueeze(2)


def _shares(grad: Tensor, offsets: Tensor) -> Tensor:
    clouds, channels, points = grad.shape
    return widen(grad).reshape(clouds, 3, channels // 3, 1, points) / offsets.shape[2]
