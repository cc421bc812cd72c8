"""Orders cells along space-filling curves, so that neighbours in space follow each other."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from layerzoo.ops._checks import as_list, check_choice, check_indices, check_same_device
from layerzoo.ops._registry import define
from layerzoo.reference import serialize as reference
from layerzoo.reference.serialize import CURVES


class Serialization(NamedTuple):
    """Both are int32, the type that `patch_attention` reads fastest."""

    order: Tensor  # (curves, P): the rows of each cloud, in that cloud's places
    depth: Tensor  # (B,)


def serialize(
    coords: Tensor,
    curves: Sequence[str] = CURVES,
    *,
    offsets: Tensor | None = None,
    depth: Tensor | None = None,
) -> Serialization:
    """Sorts the rows of each cloud along each curve. Rows of one cell keep their order.

    A curve of depth d fills the cube from 0 to 2**d. Past a depth of 16, cells are sorted by the
    top 16 bits of their coordinates.

    Args:
        coords: (P, 3) integers, 0 or more.
        curves: up to four of "z", "hilbert", and their "-trans" forms, which exchange x and y.
        offsets: (B + 1,); without them the rows are one cloud.
        depth: (B,). By default, the bit length of the cloud's largest coordinate + 1. To follow a
            finer level's curves on cells twice as large, pass its depth - 1.
    """
    check_indices("coords", coords, "P", 3)
    names = as_list("curves", curves)
    for name in names:
        check_choice("each of curves", name, CURVES)
    if len(names) > len(CURVES):
        raise ValueError(f"curves must hold at most {len(CURVES)} entries, got {len(names)}")
    if offsets is not None:
        check_indices("offsets", offsets, "B + 1")
    if depth is not None:
        check_indices("depth", depth, _count_clouds(offsets))
    check_same_device(coords=coords, offsets=offsets, depth=depth)
    return Serialization(*_serialize(coords, offsets, depth, [CURVES.index(n) for n in names]))


def _count_clouds(offsets: Tensor | None) -> int:
    return 1 if offsets is None else offsets.shape[0] - 1


def _fake(
    coords: Tensor, offsets: Tensor | None, depth: Tensor | None, curves: list[int]
) -> tuple[Tensor, Tensor]:
    order = coords.new_empty(len(curves), coords.shape[0], dtype=torch.int32)
    return order, order.new_empty(_count_clouds(offsets))


_serialize = define(
    "serialize(Tensor coords, Tensor? offsets, Tensor? depth, int[] curves) -> (Tensor, Tensor)",
    library="serialize",
    reference=reference.serialize,
    fake=_fake,
)
