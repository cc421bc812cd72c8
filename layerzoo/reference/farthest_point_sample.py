"""Farthest point sampling as a plain loop."""

from itertools import pairwise

import torch
from torch import Tensor

from layerzoo.reference.common import check_range, widen
from layerzoo.reference.packed import as_rows, cloud_slices


def farthest_point_sample(
    points: Tensor, count: int, start: int | Tensor = 0, lengths: Tensor | None = None
) -> Tensor:
    """(B, N, D) points -> (B, count) indices, padded with -1."""
    clouds, capacity, _ = points.shape
    device = points.device
    position = torch.arange(capacity, device=device)
    available = points.isfinite().all(-1)
    if lengths is not None:
        check_range("lengths", lengths, 0, capacity, ValueError)
        available &= position < lengths[:, None]
    points = widen(points.detach())
    cloud = torch.arange(clouds, device=device)
    index = torch.full((clouds, count), -1, device=device)
    nearest = torch.full_like(available, torch.inf, dtype=points.dtype)

    # The start goes first if it is available. Ties go to the lowest index.
    priority = (position == torch.as_tensor(start, device=device).reshape(-1, 1)).float()
    for step in range(min(count, capacity)):
        chosen = torch.where(available, priority, -1).argmax(-1)
        index[:, step] = torch.where(available[cloud, chosen], chosen, -1)
        available[cloud, chosen] = False
        distance = torch.zeros_like(nearest)
        for difference in (points - points[cloud, chosen, None]).unbind(-1):
            distance += difference * difference
        priority = nearest = torch.minimum(nearest, distance)
    return index


def farthest_point_sample_packed(
    points: Tensor, offsets: Tensor, sample_offsets: Tensor, total: int, start: int | Tensor = 0
) -> Tensor:
    """(N, D) points of consecutive clouds -> (total,) indices, each local to its cloud."""
    index = torch.full((total,), -1, device=points.device)
    starts = torch.as_tensor(start).expand(len(offsets) - 1).tolist()
    spans = zip(pairwise(offsets.tolist()), pairwise(sample_offsets.tolist()), starts, strict=True)
    for (begin, end), (first, last), cloud_start in spans:
        cloud = points[None, begin:end]
        index[first:last] = farthest_point_sample(cloud, last - first, cloud_start)[0]
    return index


def farthest_point_sample_rows(
    points: Tensor,
    offsets: Tensor,
    count: int,
    sample_offsets: Tensor | None,
    start: int,
    starts: Tensor | None,
) -> Tensor:
    """Rows of the batch. `count` is each cloud's or, with `sample_offsets`, the room for all."""
    clouds = cloud_slices("offsets", offsets, len(points))
    if sample_offsets is None:
        sample_offsets, count = torch.arange(len(offsets)) * count, len(clouds) * count
    index = farthest_point_sample_packed(
        points, offsets, sample_offsets, count, start if starts is None else starts
    )
    for cloud, (first, last) in zip(clouds, pairwise(sample_offsets.tolist()), strict=True):
        index[first:last] = as_rows(index[first:last], cloud.start)
    return index
