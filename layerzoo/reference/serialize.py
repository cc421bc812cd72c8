"""Orders along space-filling curves, a bit at a time."""

import torch
from torch import Tensor

from layerzoo.reference.common import check_range

CURVES = ("z", "z-trans", "hilbert", "hilbert-trans")
DEEPEST = 31


def curve_codes(coords: Tensor, curve: str, depth: Tensor, levels: int = 16) -> Tensor:
    """The (P,) places of cells on curves of (P,) depths, to `levels` bits an axis."""
    dropped = (depth - levels).clamp(min=0)
    axes = list((coords.long() >> dropped[:, None]).unbind(1))
    if curve.endswith("-trans"):
        axes[:2] = axes[1], axes[0]
    is_hilbert = curve.startswith("hilbert")
    for bit in range(levels - 1, 0, -1) if is_hilbert else ():  # Skilling 2004
        lower = torch.where(bit < depth, (1 << bit) - 1, 0)
        for axis in range(3):
            is_set = axes[axis] >> bit & 1 == 1
            exchanged = torch.where(is_set, 0, (axes[0] ^ axes[axis]) & lower)
            axes[0] = axes[0] ^ torch.where(is_set, lower, exchanged)
            axes[axis] = axes[axis] ^ exchanged
    codes = torch.zeros_like(axes[0])
    for bit in reversed(range(levels)):
        for values in axes:
            digit = values >> bit & 1
            codes = codes << 1 | (digit ^ codes & 1 if is_hilbert else digit)
    return codes


def serialize(
    coords: Tensor, offsets: Tensor | None, depth: Tensor | None, curves: list[int]
) -> tuple[Tensor, Tensor]:
    rows = torch.arange(coords.shape[0], device=coords.device)
    clouds = 1 if offsets is None else offsets.shape[0] - 1
    cloud = rows * 0 if offsets is None else torch.bucketize(rows, offsets[1:].long(), right=True)
    check_range("coords", coords, 0, 2**DEEPEST - 2)
    if depth is None:
        extent = rows.new_zeros(clouds).scatter_reduce(0, cloud, coords.amax(1).long() + 1, "amax")
        depth = (extent[:, None] >> torch.arange(DEEPEST, device=rows.device) > 0).sum(1)
    depth = depth.long().clamp(0, DEEPEST)
    check_range("coords >> depth", coords >> depth[cloud, None], 0, 0)
    levels = min(16, (64 - (len(CURVES) * clouds - 1).bit_length()) // 3)
    orders = [rows.new_empty(0, rows.shape[0])]
    for curve in curves:
        order = curve_codes(coords, CURVES[curve], depth[cloud], levels).argsort(stable=True)
        orders.append(order[cloud[order].argsort(stable=True)][None])
    return torch.cat(orders).int(), depth.int()
