"""A table of neighbours, with what the convolution's kernels prepare from it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerzoo.ops._checks import as_count, check_indices
from layerzoo.ops._registry import define
from layerzoo.ops._transforms import is_transformed
from layerzoo.reference import convolve as reference

_MASK_SLOTS = 32  # rows are ordered by a 32-bit mask of their filled slots
# Smaller tables don't repay the sort on an H100. Those of a stride, with up to 8 slots, serve one
# or two layers, and must be twice as large.
_ENTRIES_WORTH_ORDERING = 8192 * 27


class Prepared(NamedTuple):
    """A table as the ops take it; csrc/neighbor_table describes the parts. None: not built yet."""

    rows: Tensor
    order: Tensor | None = None
    reverse: Tensor | None = None
    links: Tensor | None = None
    reverse_order: Tensor | None = None
    pairs: Tensor | None = None
    mirrored: bool = False  # whether the reverse table is this one with its slots flipped


class NeighborTable:
    """A table that keeps what `convolve_neighbors` derives from it, for all layers and both passes.

    Args:
        index: (Q, K) rows of the features, or -1 for an empty slot.
        sources: P, the number of rows that the features have.
    """

    def __init__(self, index: Tensor, sources: int) -> None:
        check_indices("index", index, "Q", "K")
        sources = as_count("sources", sources)
        self._start(flatten_table(index[None], sources), sources, False, False)

    @classmethod
    def _of(
        cls, rows: Tensor, sources: int, *, one_to_one: bool = False, mirrored: bool = False
    ) -> "NeighborTable":
        """Of int32 rows that are in range. `one_to_one`: no two name one source in one slot."""
        table = object.__new__(cls)
        table._start(rows, sources, one_to_one, mirrored)
        return table

    def _start(self, rows: Tensor, sources: int, one_to_one: bool, mirrored: bool) -> None:
        self._rows, self._sources = rows, sources
        self._one_to_one, self._mirrored = one_to_one, mirrored
        self._kept: dict[str, Any] = {}

    @property
    def index(self) -> Tensor:
        """(Q, K), int64: a copy, so changing it changes nothing."""
        return self._rows.long()

    @property
    def sources(self) -> int:
        """P."""
        return self._sources

    def __repr__(self) -> str:
        rows, slots = self._rows.shape
        return f"NeighborTable(rows={rows}, slots={slots}, sources={self._sources})"

    def _prepare(self, forward: bool, reverse: bool, pairs: bool) -> Prepared:
        """With the parts that summing in either direction, and the weight's gradient, need."""
        rows = self._rows
        order = listed = None
        turned: tuple[Tensor | None, ...] = (None, None, None)
        if forward or (reverse and self._mirrored):
            order = self._row_order()
        if reverse and not self._mirrored:
            is_fixed = torch.are_deterministic_algorithms_enabled()
            turned = self._keep(
                "fixed reverse" if is_fixed else "reverse",
                lambda: turn_table(rows, self._sources, not self._one_to_one),
            )
        if pairs and rows.shape[1] <= _MASK_SLOTS:
            listed = self._pairs()
        return Prepared(rows, order, turned[0], turned[1], turned[2], listed, self._mirrored)

    def _row_order(self) -> Tensor | None:
        return self._keep("order", lambda: order_rows(self._rows))

    def _pairs(self) -> Tensor | None:
        """A wide table's aren't kept: they take much room, and seldom serve a second layer."""
        rows = self._rows
        if not rows.is_cuda:
            return None
        if rows.shape[1] > _MASK_SLOTS:
            return list_pairs(rows)
        return self._keep("pairs", lambda: list_pairs(rows))

    def _keep(self, name: str, build: Callable[[], Any]) -> Any:
        if name in self._kept:
            return self._kept[name]
        built = build()
        if _outlives_this_call(self._rows):
            self._kept[name] = built
        return built


def _outlives_this_call(rows: Tensor) -> bool:
    """What inference mode or a transform derives from an older table is of no use outside it."""
    if torch.compiler.is_compiling():
        return torch.compiler.is_dynamo_compiling() or type(rows) is not Tensor
    return not is_transformed() and (rows.is_inference() or not torch.is_inference_mode_enabled())


def order_rows(rows: Tensor) -> Tensor | None:
    if not rows.is_cuda or not 1 < rows.shape[1] <= _MASK_SLOTS:
        return None
    least = _ENTRIES_WORTH_ORDERING * (1 if rows.shape[1] > 8 else 2)
    if not torch.compiler.is_compiling() and rows.numel() < least:
        return None
    return _order(rows)


def turn_table(rows: Tensor, sources: int, chains: bool) -> tuple[Tensor | None, ...]:
    """The reverse table, its links and its order."""
    ascending = torch.are_deterministic_algorithms_enabled()
    reverse, links = _transpose(rows, sources, chains, ascending)
    return reverse, links if chains else None, order_rows(reverse)


flatten_table = define(
    "flatten_table(Tensor index, SymInt points) -> Tensor",
    library="neighbor_table",
    reference=reference.flatten_table,
    fake=lambda index, points: index.new_empty(
        index.shape[0] * index.shape[1], index.shape[2], dtype=torch.int32
    ),
)

_transpose = define(
    "transpose_table(Tensor index, SymInt sources, bool chains, bool ascending) "
    "-> (Tensor, Tensor)",
    library="neighbor_table",
    reference=reference.transpose_table,
    fake=lambda index, sources, chains, ascending: (
        index.new_empty(sources, index.shape[1]),
        index.new_empty(index.numel() + 1 if chains else 0),
    ),
)

_order = define(
    "order_table_rows(Tensor index) -> Tensor",
    library="neighbor_table",
    reference=reference.order_table_rows,
    fake=lambda index: index.new_empty(index.shape[0]),
)

list_pairs = define(
    "list_table_pairs(Tensor index) -> Tensor",
    library="neighbor_table",
    reference=reference.list_table_pairs,
    fake=lambda index: index.new_empty(index.shape[1], index.shape[0] + 1, 2),
)
