"""The maximum over each point's neighbours, as CuPy kernels with NumPy twins."""

import functools
from typing import Any

import numpy
import torch
from torch import Tensor

from layerzoo.interop import array_op

# Each kernel is (inputs, outputs, body); CuPy runs the body once for every `i`.
_KERNELS = {
    # A thread per output value, so that a warp reads one neighbour's channels together.
    "find_max": (
        "raw T values, raw I index, int64 points, int64 slots, int64 channels",
        "T largest, int32 winner",
        """
        const long long row = i / channels, first_row = row - row % points;
        T best = 0;
        int best_point = -1;
        for (long long slot = 0; slot < slots; ++slot) {
          const long long point = index[row * slots + slot];
          assert(point >= -1 && point < points && "index is out of range");
          if (point < 0) continue;
          const T value = values[(first_row + point) * channels + i % channels];
          if (best_point < 0 || value > best || (isnan(value) && !isnan(best))) {
            best = value;
            best_point = point;
          }
        }
        largest = best;
        winner = best_point;
        """,
    ),
    # A thread per incoming value.
    "add_atomically": (
        "T grad, int32 winner, int64 points, int64 channels",
        "raw T total",
        """
        const long long row = i / channels, first_row = row - row % points;
        if (winner >= 0) atomicAdd(&total[(first_row + winner) * channels + i % channels], grad);
        """,
    ),
    # A thread per cloud and channel, which fixes the order of every sum.
    "add_in_order": (
        "raw T grad, raw int32 winner, int64 points, int64 channels",
        "raw T total",
        """
        const long long first = i / channels * points * channels + i % channels;
        for (long long at = first; at < first + points * channels; at += channels) {
          if (winner[at] >= 0) total[first + winner[at] * channels] += grad[at];
        }
        """,
    ),
}


@functools.cache
def _kernel(name: str) -> Any:
    import cupy

    return cupy.ElementwiseKernel(*_KERNELS[name], name)


@array_op
def neighbor_max(values: Any, index: Any) -> tuple[Any, Any]:
    """(B, N, C) and (B, N, K) to the (B, N, C) maxima, and the point each came from or -1."""
    clouds, points, channels = values.shape
    if not isinstance(values, numpy.ndarray):
        largest, winner = numpy.empty_like(values), numpy.empty_like(values, dtype=numpy.int32)
        return _kernel("find_max")(values, index, points, index.shape[2], channels, largest, winner)

    if (wrong := index[(index < -1) | (index >= points)]).size:
        raise IndexError(f"index must be between -1 and {points - 1}, got {wrong[0]}")
    largest, winner = numpy.zeros_like(values), numpy.full(values.shape, -1, numpy.int32)
    for point in index.transpose(2, 0, 1):
        value, point = values[numpy.arange(clouds)[:, None], point], point[..., None]
        wins = (point >= 0) & ((winner < 0) | ~((value <= largest) | numpy.isnan(largest)))
        largest, winner = numpy.where(wins, value, largest), numpy.where(wins, point, winner)
    return largest, winner.astype(numpy.int32, copy=False)


@neighbor_max.gradient
def _(grad: tuple[Tensor, None], output: tuple[Tensor, Tensor], *inputs: Tensor) -> Tensor:
    return _add_to_winners(grad[0], output[1])


@array_op
def _add_to_winners(grad: Any, winner: Any) -> Any:
    clouds, points, channels = grad.shape
    total = numpy.zeros_like(grad)
    if isinstance(grad, numpy.ndarray):
        cloud, _, channel = numpy.ogrid[:clouds, :1, :channels]
        numpy.add.at(total, (cloud, winner, channel), numpy.where(winner >= 0, grad, 0))
    elif torch.are_deterministic_algorithms_enabled():
        _kernel("add_in_order")(grad, winner, points, channels, total, size=clouds * channels)
    else:
        _kernel("add_atomically")(grad, winner, points, channels, total)
    return total


@_add_to_winners.gradient
def _(grad: Tensor, output: Tensor, incoming: Tensor, winner: Tensor) -> Tensor:
    return grad.gather(1, winner.clamp(min=0).long()).where(winner >= 0, 0)
