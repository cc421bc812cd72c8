"""Stands in for Pointcept's `pointops`: packed clouds, their ends as `offset`, and int32 rows."""

import torch
import torch.nn.functional as F
from torch import Tensor

from layerzoo import ops
from layerzoo.compat._missing import refuse_other_names
from layerzoo.ops._checks import as_count, as_number, as_radius, check_floats, check_indices

__all__ = [
    "ball_query",
    "ball_query_and_group",
    "batch2offset",
    "farthest_point_sampling",
    "grouping",
    "interpolation",
    "knn_query",
    "knn_query_and_group",
    "offset2batch",
]
__getattr__ = refuse_other_names("pointops")

_MISSING_DISTANCE = 1e5
_SAME_POINT = 1e-5  # a squared distance that counts, whatever min_radius is
_MOST_CANDIDATES = 2048  # as in pointops
_QUERIES_AT_ONCE = 4096  # whose candidates take about 200 MB


def knn_query(
    nsample: int,
    xyz: Tensor,
    offset: Tensor,
    new_xyz: Tensor | None = None,
    new_offset: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """(m, nsample) rows and distances, nearest first. A missing neighbour has -1 and 1e5."""
    query, points, query_offsets, offsets = _clouds(xyz, offset, new_xyz, new_offset)
    k = as_count("nsample", nsample)
    return _as_result(*ops.knn(query, points, k, query_offsets=query_offsets, offsets=offsets))


def ball_query(
    nsample: int,
    max_radius: float,
    min_radius: float,
    xyz: Tensor,
    offset: Tensor,
    new_xyz: Tensor | None = None,
    new_offset: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Like `knn_query`, for points at `min_radius <= distance < max_radius` or at the query.

    They come in the order of their rows. A surplus is thinned evenly, from among the first 2048
    points inside `max_radius`.
    """
    k, outer = as_count("nsample", nsample), as_radius(max_radius)
    inner = as_number("min_radius", min_radius, 0)
    if inner >= outer:
        raise ValueError(f"min_radius must be below max_radius, got {inner} and {outer}")
    query, points, query_offsets, offsets = _clouds(xyz, offset, new_xyz, new_offset)
    room = max(min(len(points), _MOST_CANDIDATES), k, 1)
    reach = max(outer, _SAME_POINT**0.5)
    parts = []
    for number, part in enumerate(query.split(_QUERIES_AT_ONCE)):
        bounds = (query_offsets - number * _QUERIES_AT_ONCE).clamp(0, len(part))
        found = ops.ball_query(part, points, reach, room, query_offsets=bounds, offsets=offsets)
        parts.append(_thinned(found, inner, k))
    index, distance = zip(*parts, strict=True)
    return _as_result(torch.cat(index), torch.cat(distance))


def farthest_point_sampling(xyz: Tensor, offset: Tensor, new_offset: Tensor) -> Tensor:
    """The rows of each cloud's samples, from its first point on. It waits for the device."""
    check_floats("xyz", xyz, "n", "D")
    offsets = _offsets("offset", offset)
    counts = _offsets("new_offset", new_offset).diff()
    rows = ops.farthest_point_sample(xyz, counts, offsets=offsets)
    firsts = offsets[:-1].repeat_interleave(counts, output_size=len(rows))
    return rows.where(rows >= 0, firsts).int()


def grouping(
    idx: Tensor, feat: Tensor, xyz: Tensor, new_xyz: Tensor | None = None, with_xyz: bool = False
) -> Tensor:
    """(m, k, c), after 3 channels of neighbour minus query if `with_xyz`. A -1 gives zeros."""
    check_indices("idx", idx, "m", "k")
    grouped = ops.gather_neighbors(feat, idx)
    if not with_xyz:
        return grouped
    relative = ops.gather_neighbors(xyz, idx) - (xyz if new_xyz is None else new_xyz).unsqueeze(1)
    return torch.cat([relative.where(idx.unsqueeze(2) >= 0, 0), grouped], dim=2)


def knn_query_and_group(
    feat: Tensor,
    xyz: Tensor,
    offset: Tensor | None = None,
    new_xyz: Tensor | None = None,
    new_offset: Tensor | None = None,
    idx: Tensor | None = None,
    nsample: int | None = None,
    with_xyz: bool = False,
) -> tuple[Tensor, Tensor]:
    """`(grouping(idx, ...), idx)`, with `idx` from `knn_query` unless it is given."""
    if idx is None:
        if nsample is None or offset is None:
            raise ValueError("without idx, nsample and offset are needed")
        idx = knn_query(nsample, xyz, offset, new_xyz, new_offset)[0]
    return grouping(idx, feat, xyz, new_xyz, with_xyz), idx


def ball_query_and_group(
    feat: Tensor,
    xyz: Tensor,
    offset: Tensor | None = None,
    new_xyz: Tensor | None = None,
    new_offset: Tensor | None = None,
    idx: Tensor | None = None,
    max_radio: float | None = None,
    min_radio: float = 0,
    nsample: int | None = None,
    with_xyz: bool = False,
) -> tuple[Tensor, Tensor]:
    """`(grouping(idx, ...), idx)`, with `idx` from `ball_query` unless it is given."""
    if idx is None:
        if nsample is None or offset is None or max_radio is None:
            raise ValueError("without idx, nsample, offset and max_radio are needed")
        idx = ball_query(nsample, max_radio, min_radio, xyz, offset, new_xyz, new_offset)[0]
    return grouping(idx, feat, xyz, new_xyz, with_xyz), idx


def interpolation(
    xyz: Tensor, new_xyz: Tensor, feat: Tensor, offset: Tensor, new_offset: Tensor, k: int = 3
) -> Tensor:
    """`feat` carried from `xyz` to `new_xyz`, weighted by inverse distance."""
    query, points, query_offsets, offsets = _clouds(xyz, offset, new_xyz, new_offset)
    return ops.interpolate(query, points, feat, k, query_offsets=query_offsets, offsets=offsets)


def offset2batch(offset: Tensor) -> Tensor:
    """Each row's cloud. It waits for the device."""
    return torch.repeat_interleave(_offsets("offset", offset).diff().long())


def batch2offset(batch: Tensor) -> Tensor:
    """Where each cloud ends. It waits for the device."""
    return batch.bincount().cumsum(0).int()


def _offsets(name: str, ends: Tensor) -> Tensor:
    check_indices(name, ends, "B")
    return F.pad(ends, (1, 0))


def _clouds(
    xyz: Tensor, offset: Tensor, new_xyz: Tensor | None, new_offset: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The queries, the points and the offsets of both. Searches pass no gradient on."""
    check_floats("xyz", xyz, "n", "D")
    points, offsets = xyz.detach(), _offsets("offset", offset)
    if new_xyz is None or new_offset is None or (new_xyz is xyz and new_offset is offset):
        return points, points, offsets, offsets
    check_floats("new_xyz", new_xyz, "m", xyz.shape[1])
    return new_xyz.detach(), points, _offsets("new_offset", new_offset), offsets


def _thinned(found: ops.Neighbors, inner: float, k: int) -> tuple[Tensor, Tensor]:
    index, squared = found
    counts = ((index >= 0) & ((squared >= inner**2) | (squared <= _SAME_POINT))).cumsum(1)
    total, slots = counts[:, -1:], torch.arange(k, device=index.device)
    ranks = slots * total.clamp(min=k) // max(k, 1)
    columns = torch.searchsorted(counts, ranks, right=True).clamp(max=index.shape[1] - 1)
    return index.gather(1, columns).where(slots < total, -1), squared.gather(1, columns)


def _as_result(index: Tensor, squared_distance: Tensor) -> tuple[Tensor, Tensor]:
    return index.int(), squared_distance.sqrt().masked_fill(index < 0, _MISSING_DISTANCE)
