"""Groups points by the cells of a grid, at one or several levels."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layerzoo.ops import segments
from layerzoo.ops._checks import (
    as_count,
    as_positive,
    check_choice,
    check_floats,
    check_indices,
    check_same_device,
    check_tensor,
    wide_type,
)
from layerzoo.ops._registry import define
from layerzoo.reference import voxels as reference

_MOST_LEVELS = 21
_RANGE = "cells must lie in [-2^20, 2^20) on each axis; centre the points, or use a larger size"


class Voxels:
    """One level of `voxelize`. Its members are the points or, above it, the level below's voxels.

    Attributes:
        coords: (V, D) int32 cells, in Z-order within each cloud.
        offsets: (B + 1,), where each cloud's voxels start.
        index: (P,), each member's voxel, or -1 for a point that isn't finite.
        coarser: the next level, whose cells are twice as large, or None.
    """

    def __init__(
        self,
        coords: Tensor,
        offsets: Tensor,
        index: Tensor,
        starts: Tensor,
        order: Tensor | None,
        host_offsets: list[int] | None,
    ) -> None:
        self.coords, self.offsets, self.index = coords, offsets, index
        self.coarser: Voxels | None = None
        # The members of voxel v are order[starts[v] : starts[v + 1]], in ascending order.
        self._starts, self._order = starts, order
        self._host_offsets = host_offsets  # None: rows may follow the last voxel

    @property
    def counts(self) -> list[int]:
        """The number of voxels in each cloud. After a call with `capacity`, this waits."""
        offsets = self._host_offsets or self.offsets.tolist()
        return [end - start for start, end in itertools.pairwise(offsets)]

    def pool(self, values: Tensor, reduce: str = "mean") -> Tensor:
        """Folds (P, ...) values of the members into (V, ...).

        `reduce` is "mean", "max", "min", "sum", "first", which takes any dtype, or "vote". A vote
        takes (P,) labels and gives the most frequent, the lowest on a tie; a negative label wins
        only where there is no other.
        """
        check_choice("reduce", reduce, ("mean", "max", "min", "sum", "first", "vote"))
        self._check(values, self.index.shape[0])
        if reduce == "first":
            return self._pick(values, self._starts[:-1], self._order)
        if reduce == "vote":
            return self._vote(values)
        check_floats("values", values)
        return segments.reduce_in_order(values, self._starts, self._order, reduce)

    def unpool(self, values: Tensor) -> Tensor:
        """Gives each member its voxel's row: (V, ...) to (P, ...), with 0 where `index` is -1."""
        self._check(values, self.coords.shape[0])
        if not values.is_floating_point():
            return torch.cat([values, values.new_zeros(1, *values.shape[1:])])[self.index]
        members = self.index.shape[0]
        rows = segments._spread(
            segments.as_rows(values), self._starts, self._order, None, members, False
        )
        return rows if values.dim() == 2 else rows.view(members, *values.shape[1:])

    def __repr__(self) -> str:
        return f"Voxels(voxels={self.coords.shape[0]}, clouds={self.offsets.shape[0] - 1})"

    def _check(self, values: Tensor, rows: int) -> None:
        check_tensor("values", values, rows, *getattr(values, "shape", ())[1:])
        check_same_device(voxels=self.coords, values=values)

    def _pick(self, values: Tensor, places: Tensor, order: Tensor | None) -> Tensor:
        """The member at each voxel's place in `order`, and 0 for a row that is no voxel."""
        if self._host_offsets is not None:
            members = places if order is None else order[places]
            if values.dim() != 2:
                return values.index_select(0, members)
            # On a GPU, index_select takes a block for each row of 16 bytes.
            return values.gather(0, members[:, None].expand(-1, values.shape[1]))
        members = places if order is None else F.pad(order, (0, 1))[places]
        members = members.where(self._starts.diff() > 0, -1)
        return torch.cat([values, values.new_zeros(1, *values.shape[1:])])[members]

    def _vote(self, labels: Tensor) -> Tensor:
        if labels.dim() != 1 or labels.is_floating_point():
            raise TypeError(
                f"a vote takes (P,) integer labels, got {labels.dtype} of {tuple(labels.shape)}"
            )
        members, voxels = labels.shape[0], self.coords.shape[0]
        order = labels.argsort(stable=True)
        voxel, by_voxel = self.index[order].sort(stable=True)
        order = order[by_voxel]
        label = labels[order]
        is_new = (voxel != voxel.roll(1)) | (label != label.roll(1))
        run = is_new.cumsum(0)
        votes = run.new_zeros(members + 1).scatter_add(0, run, torch.ones_like(run))[run]
        # The count, then the place, in one number.
        scores = (votes + members * (label >= 0)) * (members + 1)
        scores = scores + torch.arange(members, 0, -1, device=labels.device)
        best = scores.new_zeros(voxels + 1).scatter_reduce(0, voxel + 1, scores, "amax")[1:]
        return self._pick(labels, members - best % (members + 1), order)


def voxelize(
    points: Tensor,
    size: float | Sequence[float],
    *,
    offsets: Tensor | None = None,
    capacity: int | None = None,
    levels: int = 1,
) -> Voxels:
    """Puts each point in the cell `floor(point / size)`, which must lie in [-2²⁰, 2²⁰).

    On a GPU this waits once, to learn the sizes of all levels, unless it is given a `capacity`.
    It sorts and waits a second time if a cell lies beyond ±2¹⁵.

    Args:
        points: (P, D), for D ≤ 3.
        size: the cells' edge, or one for each axis.
        offsets: (B + 1,); without them the points are one cloud.
        capacity: the rows that each level gets. Those past `offsets[-1]` are 0 and take part in
            nothing. More voxels than that are an error.
        levels: how many levels `coarser` leads through, the first included.
    """
    check_floats("points", points, "P", "D")
    dimensions = points.shape[1]
    if not 1 <= dimensions <= 3:
        raise ValueError(f"points must have 1 to 3 coordinates, got {dimensions}")
    sizes = list(size) if isinstance(size, Sequence) else [size] * dimensions
    if len(sizes) != dimensions:
        raise ValueError(f"size must be one number or {dimensions} of them, got {size!r}")
    sizes = [as_positive("size", edge) for edge in sizes]
    check_offsets(offsets)
    check_same_device(points=points, offsets=offsets)
    if (levels := as_count("levels", levels, 1)) > _MOST_LEVELS:
        raise ValueError(f"levels must be at most {_MOST_LEVELS}, got {levels}")

    points = points.detach().to(wide_type(points.dtype))
    if capacity is None:
        chain = _exact_levels(points, sizes, offsets, levels)
    else:
        found = _voxelize(points, sizes, offsets, levels)
        chain = _padded_levels(as_count("capacity", capacity), *found)
    for finer, coarser in itertools.pairwise(chain):
        finer.coarser = coarser
    return chain[0]


def _voxelize_and_wait(points: Tensor, *arguments: Any) -> tuple[tuple[Tensor, ...], list[int]]:
    """Also gives the offsets of all levels on the host."""
    for narrow in (True, False):
        found = _voxelize(points, *arguments, narrow)
        *numbers, fault = found[-1].tolist()
        if not fault:
            return found, numbers
    raise ValueError(f"point {fault - 1} is at {points[fault - 1].tolist()}, but {_RANGE}")


def _exact_levels(
    points: Tensor, sizes: list[float], clouds: Tensor | None, levels: int
) -> list[Voxels]:
    if torch.compiler.is_compiling():  # where the number of clouds may be a symbol
        found = _voxelize(points, sizes, clouds, levels)
        refuse_unless(found[-1][-1] == 0, _RANGE)
        on_host: list[Any] = [None] * levels
        totals = found[-1][:-1].view(levels, -1)[:, -1].tolist()
    else:
        found, numbers = _voxelize_and_wait(points, sizes, clouds, levels)
        width = len(numbers) // levels
        on_host = [numbers[level * width : (level + 1) * width] for level in range(levels)]
        totals = [level[-1] for level in on_host]
    coords, index, starts, order, summary = found
    offsets, members = summary[:-1].view(levels, -1), index.shape[1]
    chain = []
    for level, total in enumerate(totals):
        if torch.compiler.is_compiling():
            torch._check(total >= 0)
            torch._check(total <= index.shape[1])
        parts = coords[level, :total], offsets[level], index[level, :members]
        chain.append(
            Voxels(*parts, starts[level, : total + 1], None if level else order, on_host[level])
        )
        members = total
    return chain


def _padded_levels(capacity: int, *found: Tensor) -> list[Voxels]:
    coords, index, starts, order, summary = found
    offsets = summary[:-1].view(index.shape[0], -1)
    totals = offsets[:, -1:]
    refuse_unless(summary[-1] == 0, _RANGE)
    refuse_unless(totals[0, 0] <= capacity, "the points fill more voxels than capacity")
    rows = torch.arange(capacity + 1, device=index.device)
    is_voxel, spare = rows[:-1] < totals, capacity - index.shape[1]
    coords = F.pad(coords, (0, 0, 0, spare)).where(is_voxel[..., None], 0)
    starts = starts.gather(1, rows.minimum(totals))
    members = [index[0], *F.pad(index[1:], (0, spare)).where(is_voxel[:-1], -1).unbind()]
    return [
        Voxels(coords[level], offsets[level], own, starts[level], None if level else order, None)
        for level, own in enumerate(members)
    ]


def check_offsets(offsets: Tensor | None) -> None:
    if offsets is not None:
        check_indices("offsets", offsets, "B + 1")
        if offsets.shape[0] == 0:
            raise ValueError("offsets must have shape (B + 1,) and start at 0, got none")


def refuse_unless(condition: Tensor, message: str) -> None:
    """Without waiting for a GPU, where it is a device-side assertion."""
    if condition.is_cuda or torch.compiler.is_compiling():
        torch._assert_async(condition, message)
    elif not condition:
        raise ValueError(message)


def _fake(
    points: Tensor, size: Any, offsets: Tensor | None, levels: int, narrow: bool = False
) -> tuple[Tensor, ...]:
    rows, width = points.shape[0], 2 if offsets is None else offsets.shape[0]
    shapes = (levels, rows), (levels, rows + 1), (rows,), (levels * width + 1,)
    return (
        points.new_empty(levels, *points.shape, dtype=torch.int32),
        *(points.new_empty(shape, dtype=torch.int64) for shape in shapes),
    )


_voxelize = define(
    "voxelize(Tensor points, float[] size, Tensor? offsets, int levels, bool narrow=False) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    library="voxelize",
    reference=reference.voxelize,
    fake=_fake,
)
