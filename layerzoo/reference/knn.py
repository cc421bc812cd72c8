"""Neighbour searches and the gradient of their distances in plain PyTorch."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from layerzoo.reference.common import check_range, widen
from layerzoo.reference.gather import gather_neighbors
from layerzoo.reference.packed import as_rows, cloud_slices

Pair = tuple[Tensor, Tensor]

# Queries are taken in chunks, so that memory stays linear.
_PAIRS_AT_ONCE = 1 << 22


def knn(
    query: Tensor,
    points: Tensor,
    k: int,
    query_lengths: Tensor | None = None,
    lengths: Tensor | None = None,
    exclude_self: bool = False,
    method: str = "auto",
) -> Pair:
    return _search(query, points, math.inf, k, False, query_lengths, lengths, exclude_self)


def ball_query(
    query: Tensor,
    points: Tensor,
    radius: float,
    k: int,
    by_index: bool,
    query_lengths: Tensor | None = None,
    lengths: Tensor | None = None,
    method: str = "auto",
) -> Pair:
    return _search(query, points, radius, k, by_index, query_lengths, lengths, False)


def search_int32(
    query: Tensor, points: Tensor, radius: float, k: int, by_index: bool, root: bool
) -> tuple[Tensor, Tensor, Tensor]:
    index, distance = ball_query(query, points, radius, k, by_index)
    narrow = index.where(index >= 0, index[:, :, :1]) if by_index else index
    return index, distance.sqrt() if root else distance, narrow.clamp(min=0).int()


def search_packed(
    query: Tensor,
    points: Tensor,
    query_offsets: Tensor,
    offsets: Tensor,
    max_length: int,
    radius: float,
    k: int,
    by_index: bool,
    exclude_self: bool,
    method: str = "auto",
) -> Pair:
    for starts, rows in ((query_offsets, len(query)), (offsets, len(points))):
        check_range("offsets", starts, 0, rows, ValueError)
    check_range("lengths", query_offsets.diff(), 0, len(query), ValueError)
    check_range("lengths", offsets.diff(), 0, max_length, ValueError)
    index = query.new_full((len(query), k), -1, dtype=torch.int64)
    distance = query.new_full((len(query), k), math.inf)
    for cloud in range(len(offsets) - 1):
        asked = slice(*query_offsets[cloud : cloud + 2].tolist())
        searched = slice(*offsets[cloud : cloud + 2].tolist())
        index[None, asked], distance[None, asked] = _search(
            query[None, asked],
            points[None, searched],
            radius,
            k,
            by_index,
            None,
            None,
            exclude_self,
        )
    return index, distance


def search_rows(
    query: Tensor,
    points: Tensor,
    query_offsets: Tensor,
    offsets: Tensor,
    radius: float,
    k: int,
    by_index: bool,
    exclude_self: bool,
    method: str = "auto",
) -> Pair:
    clouds = cloud_slices("offsets", offsets, len(points))
    query_clouds = cloud_slices("query_offsets", query_offsets, len(query))
    index = query.new_empty((len(query), k), dtype=torch.int64)
    distance = widen(query).new_empty((len(query), k))
    for asked, searched in zip(query_clouds, clouds, strict=True):
        pair = query[None, asked], points[None, searched]
        found, distance[None, asked] = _search(*pair, radius, k, by_index, None, None, exclude_self)
        index[None, asked] = as_rows(found, searched.start)
    return index, distance


def feature_knn_rows(
    query: Tensor,
    points: Tensor,
    query_offsets: Tensor,
    offsets: Tensor,
    k: int,
    exclude_self: bool,
) -> Pair:
    return search_rows(query, points, query_offsets, offsets, math.inf, k, False, exclude_self)


def neighbor_distance(
    query: Tensor, points: Tensor, index: Tensor, squared_distance: Tensor
) -> Tensor:
    return squared_distance


def neighbor_distance_backward(grad: Tensor, query: Tensor, points: Tensor, index: Tensor) -> Pair:
    offset = query.unsqueeze(2) - gather_neighbors(points, index)
    pull = torch.where(index.unsqueeze(3) >= 0, 2 * grad.unsqueeze(3) * offset, 0)
    terms = pull.flatten(1, 2)
    # A row in front takes the empty slots.
    rows = (index.to(torch.int64) + 1).flatten(1).unsqueeze(2).expand_as(terms)
    sums = F.pad(torch.zeros_like(points), (0, 0, 1, 0)).scatter_add(1, rows, -terms)
    return pull.sum(2), sums[:, 1:]


def _search(
    query: Tensor,
    points: Tensor,
    radius: float,
    k: int,
    by_index: bool,
    query_lengths: Tensor | None,
    lengths: Tensor | None,
    exclude_self: bool,
) -> Pair:
    query = with_nan_padding("query_lengths", widen(query), query_lengths)
    points = with_nan_padding("lengths", widen(points), lengths)
    squared_radius = torch.tensor(radius, dtype=points.dtype).square().item()
    clouds, count, dimensions = points.shape
    columns = torch.arange(count, device=points.device)
    rows = torch.arange(query.shape[1], device=points.device)

    def search_chunk(chunk: Tensor) -> Pair:
        distance = points.new_zeros(clouds, len(chunk), count)
        for axis in range(dimensions):
            distance += (query[:, chunk, None, axis] - points[:, None, :, axis]).square()
        inside = distance < squared_radius
        if exclude_self:
            inside &= chunk[:, None] != columns
        distance = distance.masked_fill(~inside, math.inf)
        rank = distance.masked_fill(inside, 0) if by_index else distance
        index = rank.argsort(dim=2, stable=True)[:, :, :k]
        return index.masked_fill(~inside.gather(2, index), -1), distance.gather(2, index)

    chunks = rows.split(max(_PAIRS_AT_ONCE // max(clouds * count, 1), 1))
    indices, distances = zip(*map(search_chunk, chunks), strict=True)
    spare = (0, max(k - count, 0))
    return (
        F.pad(torch.cat(indices, 1), spare, value=-1),
        F.pad(torch.cat(distances, 1), spare, value=math.inf),
    )


def with_nan_padding(name: str, points: Tensor, lengths: Tensor | None) -> Tensor:
    if lengths is None:
        return points
    check_range(name, lengths, 0, points.shape[1], ValueError)
    is_padding = torch.arange(points.shape[1], device=points.device) >= lengths[:, None]
    return points.masked_fill(is_padding.unsqueeze(2), math.nan)
