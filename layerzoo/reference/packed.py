"""Packed batches in plain PyTorch."""

from itertools import pairwise

import torch
from torch import Tensor


def cloud_slices(name: str, offsets: Tensor, rows: int) -> list[slice]:
    """Each cloud's rows. The messages are those of `csrc/packed`."""
    bounds = offsets.tolist()
    if bounds[0] != 0:
        raise ValueError(f"{name} must start at 0, got {bounds[0]}; B clouds have B + 1 offsets")
    for begin, end in pairwise(bounds):
        if end < begin:
            raise ValueError(f"{name} must not decrease, got {end} after {begin}")
    if bounds[-1] != rows:
        raise ValueError(f"{name} must end at the number of rows, {rows}, got {bounds[-1]}")
    return [slice(begin, end) for begin, end in pairwise(bounds)]


def cloud_of_rows(offsets: Tensor, rows: int) -> Tensor:
    """(rows,): the cloud that each row is in."""
    positions = torch.arange(rows, device=offsets.device, dtype=offsets.dtype)
    return torch.searchsorted(offsets[1:].contiguous(), positions, right=True)


def as_rows(index: Tensor, first_row: int) -> Tensor:
    """A cloud's own indices as rows of its batch."""
    return index.where(index < 0, index + first_row)
