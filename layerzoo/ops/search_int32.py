"""Searches whose indices come as the CUDA extensions of older networks give them."""

import torch
from torch import Tensor

from layerzoo.ops._registry import define
from layerzoo.ops._search import checked_spatial_clouds, fake_neighbors
from layerzoo.reference import knn as reference


def search_int32(
    query: Tensor, points: Tensor, radius: float, k: int, *, by_index: bool, root: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """`ball_query`'s index and distance without a gradient, and the index again as int32.

    In that one an empty slot is 0 or, with `by_index`, its row's first hit. With `root`, distances
    are not squared.
    """
    query, points = checked_spatial_clouds(query, points, None, None)
    return _search(query, points, radius, k, by_index, root)


def _fake(query: Tensor, points: Tensor, radius: float, k: int, *_: bool) -> tuple[Tensor, ...]:
    index, distance = fake_neighbors(query, k)
    return index, distance, torch.empty_like(index, dtype=torch.int32)


_search = define(
    "search_int32(Tensor query, Tensor points, float radius, SymInt k, bool by_index, bool root) "
    "-> (Tensor index, Tensor distance, Tensor narrow)",
    library="neighbor_search",
    reference=reference.search_int32,
    fake=_fake,
    per_cloud=True,
)
