"""Between padded batches with `lengths` and packed ones."""

import operator
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layerzoo.ops._checks import check_lengths, check_same_device
from layerzoo.reference.common import check_range


def rows_within(name: str, lengths: Tensor, points: Tensor) -> Tensor:
    """(B, N): which rows of the padded `points` are no padding."""
    check_lengths(name, lengths, points)
    check_same_device(points=points, **{name: lengths})
    check_range(name, lengths, 0, points.shape[1], ValueError)
    return torch.arange(points.shape[1], device=points.device) < lengths.unsqueeze(1)


class Packing:
    """Drops the padding of a batch and puts it back. It waits for the device once."""

    def __init__(self, lengths: Tensor, points: Tensor, name: str = "lengths") -> None:
        self.shape = points.shape[:2]
        self.rows = rows_within(name, lengths, points).flatten().nonzero().squeeze(1)
        self.offsets = offsets_of(lengths)

    def pack(self, padded: Any) -> Any:
        return None if padded is None else padded.flatten(0, 1).index_select(0, self.rows)

    def unpack(self, packed: Tensor) -> Tensor:
        """With zeros for padding."""
        return place_rows(packed, self.rows, self.shape)


def place_rows(packed: Tensor, rows: Tensor, shape: Sequence[int]) -> Tensor:
    zeros = packed.new_zeros(shape[0] * shape[1], packed.shape[1])
    return zeros.index_copy(0, rows, packed).unflatten(0, shape)


def offsets_of(lengths: Tensor) -> Tensor:
    return F.pad(lengths.cumsum(0), (1, 0))


def leading_rows(starts: Tensor, offsets: Tensor, total: int) -> Tensor:
    """(total,): for each cloud, as many rows from its start on as `offsets` give it."""
    places = torch.arange(total, device=offsets.device)
    clouds = torch.searchsorted(offsets, places, right=True) - 1
    return places - offsets[clouds] + starts[clouds]


def kept_of(offsets: Tensor, stride: int) -> Tensor:
    """(B,): one row in `stride` of each cloud. Offsets that fall are for the ops to refuse."""
    return (offsets.diff().clamp(min=0) + stride - 1) // stride


def totals_after(offsets: Tensor, strides: Sequence[int]) -> list[int]:
    """The rows left after each of the stages that keep one in `stride`. It waits once."""
    totals = [kept_of(offsets, stride).sum() for stride in accumulate(strides, operator.mul)]
    found = torch.stack(totals).tolist()
    for total in found:
        torch._check(total >= 0)  # for torch.export, which can't see the value
    return found
