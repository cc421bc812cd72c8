"""The private op under NeighborConv; csrc/neighbor_filter/neighbor_filter.h defines it."""

from typing import Any

import torch
from torch import Tensor

from layerzoo.ops._registry import define
from layerzoo.reference import neighbor_filter as reference

_INPUTS = "Tensor x, Tensor y, Tensor z, Tensor offsets, Tensor taps, Tensor slopes"


def _fake(x: Tensor, y: Tensor, z: Tensor, offsets: Tensor, *_: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], 3 * x.shape[1], offsets.shape[3])


def _fake_gradient(
    grad: Tensor, x: Tensor, y: Tensor, z: Tensor, offsets: Tensor, taps: Tensor, slopes: Tensor
) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in (x, y, z, taps, slopes))


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, y, z, offsets, taps, slopes = ctx.saved_tensors
    # Under create_graph=True the same formula runs as torch ops, which have derivatives.
    gradient = reference.filter_neighbors_backward if torch.is_grad_enabled() else _gradient
    *of_maps, of_taps, of_slopes = gradient(grad, x, y, z, offsets, taps, slopes)
    of_offsets = None
    if ctx.needs_input_grad[3]:  # only where the coordinates are learnt
        of_offsets = reference.offsets_gradient(grad, x, y, z, offsets, slopes)
    return *of_maps, of_offsets, of_taps, of_slopes


# Maps of (B, C, K*N), offsets of (B, 3, K, N) and weights of (3, C, K) give (B, 3*C, N). Offsets
# and weights are float32, or float64 for float64 maps.
filter_neighbors = define(
    f"_filter_neighbors({_INPUTS}) -> Tensor",
    library="neighbor_filter",
    reference=reference.filter_neighbors,
    fake=_fake,
    backward=_backward,
    setup_context=_save,
)
_gradient = define(
    f"_filter_neighbors_backward(Tensor grad, {_INPUTS}) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    library="neighbor_filter",
    reference=reference.filter_neighbors_backward,
    fake=_fake_gradient,
)
