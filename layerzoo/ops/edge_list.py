"""From a sorted batch vector to offsets, and from a search's result to a list of edges.

Both wait for the device once, to learn a size.
"""

import torch
from torch import Tensor

from layerzoo.ops._registry import define
from layerzoo.reference import edge_list as reference

# A batch with more clouds than this takes a second pass.
_USUAL_CLOUDS = 64


def cloud_offsets(name: str, batch: Tensor, clouds: int = 0) -> tuple[Tensor, list[int]]:
    """The first row of each cloud and then the number of rows, on the device and as a list.

    There are as many clouds as `batch` names, or `clouds` if that is more.
    """
    room = clouds or _USUAL_CLOUDS
    summary = _summarize(batch, room)
    *rows, named = summary.tolist()
    if named < 0:
        raise ValueError(f"{name} must be sorted and not negative; sort the points by cloud")
    if named > room:
        return cloud_offsets(name, batch, named)
    count = max(named, clouds) + 1
    return summary[:count], rows[:count]


def edge_list(
    index: Tensor, batch: Tensor | None, offsets: Tensor, neighbors_first: bool
) -> Tensor:
    """(2, E): the row of the query and of the neighbour, for each filled slot of (M, K) `index`.

    `batch` (M,) holds each query's cloud, and `offsets` where the searched clouds start.
    """
    room, count = _edge_list(index, batch, offsets, neighbors_first)
    size = 2 * int(count)
    edges = room if size == len(room) else room[:size]
    return (edges.clone() if 2 * size < len(room) else edges).view(2, size // 2)


_summarize = define(
    "summarize_batch(Tensor batch, SymInt clouds) -> Tensor",
    library="edge_list",
    reference=reference.summarize_batch,
    fake=lambda batch, clouds: batch.new_empty(clouds + 2, dtype=torch.int64),
)
_edge_list = define(
    "edge_list(Tensor index, Tensor? batch, Tensor offsets, bool neighbors_first) "
    "-> (Tensor edges, Tensor count)",
    library="edge_list",
    reference=reference.edge_list,
    fake=lambda index, *_: (index.new_empty(2 * index.numel()), index.new_empty(())),
)
