"""Copies each slot's neighbour out of three channel-first feature maps."""

from typing import Any

import torch
from torch import Tensor

from layerzoo.ops._checks import check_floats, check_indices, check_same_device, promote
from layerzoo.ops._packed import is_packed
from layerzoo.ops._registry import define
from layerzoo.reference import neighbor_fill as reference

Maps = tuple[Tensor, Tensor, Tensor]


def neighbor_fill(x: Tensor, y: Tensor, z: Tensor, neighbors: Tensor) -> Maps:
    """Lays out the neighbourhoods of three feature maps, ready to be convolved.

    `nx[b, :, i*K + j] = x[b, :, neighbors[b, i, j] - 1]`, and likewise for `y` and `z`.

    Args:
        x, y, z: (B, C, N), or packed (C, P), each with its own C.
        neighbors: (B, M, K), or (Q, K), 1-based. A slot of 0 or less is empty and is filled with
            zeros, so `knn(...).index + 1` fits.

    Returns:
        `(nx, ny, nz)`, each (B, C, M*K), or (C, Q*K).
    """
    if is_packed(x):
        check_floats("y", y, "C", x.shape[1])
        check_floats("z", z, "C", x.shape[1])
        check_indices("neighbors", neighbors, "Q", "K")
        nx, ny, nz = neighbor_fill(*(tensor.unsqueeze(0) for tensor in (x, y, z, neighbors)))
        return nx.squeeze(0), ny.squeeze(0), nz.squeeze(0)
    check_floats("x", x, "B", "C", "N")
    clouds, _, points = x.shape
    check_floats("y", y, clouds, "C", points)
    check_floats("z", z, clouds, "C", points)
    check_indices("neighbors", neighbors, clouds, "M", "K")
    check_same_device(x=x, y=y, z=z, neighbors=neighbors)
    return _fill(*promote(x, y, z), neighbors)


def _with_length(maps: Maps, length: int) -> tuple[Tensor, ...]:
    return tuple(features.new_empty(*features.shape[:2], length) for features in maps)


def _fake_fill(x: Tensor, y: Tensor, z: Tensor, neighbors: Tensor) -> tuple[Tensor, ...]:
    return _with_length((x, y, z), neighbors.shape[1] * neighbors.shape[2])


def _fake_unfill(
    x: Tensor, y: Tensor, z: Tensor, neighbors: Tensor, points: int, deterministic: bool
) -> tuple[Tensor, ...]:
    return _with_length((x, y, z), points)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Maps) -> None:
    ctx.save_for_backward(inputs[3])
    ctx.length = inputs[0].shape[2]


def _fill_backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    needed = ctx.needs_input_grad[:3]
    # A map that needs no gradient goes in with no channels, and costs nothing.
    wanted = [grad if need else grad[:, :0] for grad, need in zip(grads, needed, strict=True)]
    deterministic = torch.are_deterministic_algorithms_enabled()
    sums = _unfill(*wanted, *ctx.saved_tensors, ctx.length, deterministic)
    return *(total if need else None for total, need in zip(sums, needed, strict=True)), None


def _unfill_backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    return *_fill(*grads, *ctx.saved_tensors), None, None, None


# Both ops are linear and each is the other's adjoint, which gives derivatives of any order.
_fill = define(
    "neighbor_fill(Tensor x, Tensor y, Tensor z, Tensor neighbors) -> (Tensor, Tensor, Tensor)",
    library="neighbor_fill",
    reference=reference.neighbor_fill,
    fake=_fake_fill,
    backward=_fill_backward,
    setup_context=_save,
    per_cloud=True,
)
_unfill = define(
    "neighbor_fill_backward(Tensor x, Tensor y, Tensor z, Tensor neighbors, SymInt points, "
    "bool deterministic) -> (Tensor, Tensor, Tensor)",
    library="neighbor_fill",
    reference=reference.neighbor_fill_backward,
    fake=_fake_unfill,
    backward=_unfill_backward,
    setup_context=_save,
    per_cloud=True,
)
