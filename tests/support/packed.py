"""Packed batches of random clouds."""

import itertools

import torch


def packed(lengths, dimensions, device, dtype=torch.float32, index_type=torch.int64):
    """Clouds that overlap in space, so that a look into the wrong one shows."""
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=index_type, device=device)
    return torch.randn(sum(lengths), dimensions, dtype=dtype, device=device), offsets
