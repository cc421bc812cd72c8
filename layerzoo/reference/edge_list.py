"""Batch vectors and edge lists in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor


def summarize_batch(batch: Tensor, clouds: int) -> Tensor:
    batch = batch.long().contiguous()
    offsets = torch.searchsorted(batch, torch.arange(clouds + 1, device=batch.device))
    is_sorted = (F.pad(batch, (1, 0)).diff() >= 0).all()
    named = F.pad(batch + 1, (1, 0))[-1:]
    return torch.cat([offsets, named.where(is_sorted, -1)])


def edge_list(
    index: Tensor, batch: Tensor | None, offsets: Tensor, neighbors_first: bool
) -> tuple[Tensor, Tensor]:
    queries, slots = (index >= 0).nonzero().unbind(1)
    neighbors = index[queries, slots] + (0 if batch is None else offsets[batch[queries]])
    edges = torch.cat([neighbors, queries] if neighbors_first else [queries, neighbors])
    return F.pad(edges, (0, 2 * index.numel() - len(edges))), index.new_tensor(len(queries))
