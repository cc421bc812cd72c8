"""Searching and sampling by batch vector, in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from layerzoo.reference.farthest_point_sample import farthest_point_sample_packed
from layerzoo.reference.knn import search_rows


def search_edges(
    x: Tensor,
    y: Tensor,
    batch_x: Tensor | None,
    batch_y: Tensor | None,
    most_clouds: int,
    radius: float,
    k: int,
    by_index: bool,
    exclude_self: bool,
    neighbors_first: bool,
) -> Tensor:
    sizes = _sizes("batch_x", batch_x, x), _sizes("batch_y", batch_y, y)
    clouds = max(map(len, sizes))
    if clouds > 1 and (batch_x is None or batch_y is None):
        raise ValueError("batch_x and batch_y are both needed for more than one cloud")
    offsets, query_offsets = (_offsets(each, clouds, most_clouds) for each in sizes)
    index = search_rows(y, x, query_offsets, offsets, radius, k, by_index, exclude_self)[0]
    edges = torch.stack([(index >= 0).nonzero()[:, 0], index[index >= 0]])
    return edges.flip(0) if neighbors_first else edges


def sample_by_ratio(
    points: Tensor,
    batch: Tensor | None,
    batch_size: int,
    offsets: Tensor | None,
    ratio: float,
    ratios: Tensor | None,
    seed: int,
) -> Tensor:
    if offsets is None:
        sizes = _sizes("batch", batch, points).cpu()
        clouds = len(sizes) if batch is None or not len(batch) or batch_size < 0 else batch_size
        offsets = _offsets(sizes, clouds, clouds)
    sizes = offsets.diff()
    if ratios is not None and len(ratios) not in (1, len(sizes)):
        raise ValueError("expected one ratio, or one for each cloud")
    shares = sizes.to(points.dtype) * (ratio if ratios is None else ratios.to(points.dtype))
    counts = shares.ceil().long().minimum(sizes)
    starts = torch.zeros_like(sizes)
    if seed >= 0:
        starts.random_(generator=torch.Generator().manual_seed(seed)).remainder_(sizes.clamp(min=1))
    sample_offsets = F.pad(counts.cumsum(0), (1, 0))
    local = farthest_point_sample_packed(points, offsets, sample_offsets, int(counts.sum()), starts)
    return local.clamp(min=0) + offsets[:-1].repeat_interleave(counts).to(points.device)


def _sizes(name: str, batch: Tensor | None, points: Tensor) -> Tensor:
    if batch is None:
        return torch.tensor([len(points)], device=points.device)
    if (F.pad(batch, (1, 0)).diff() < 0).any():
        raise ValueError(f"{name} must be sorted and not negative; sort the points by cloud")
    if (batch >= 2**31 - 1).any():
        raise ValueError(f"expected numbers below two billion in {name}")
    return batch.bincount(minlength=1)


def _offsets(sizes: Tensor, clouds: int, most_clouds: int) -> Tensor:
    if len(sizes) > most_clouds:
        raise ValueError(f"batch_size must be at least {len(sizes)}, got {most_clouds}")
    return F.pad(sizes, (1, clouds - len(sizes))).cumsum(0)
