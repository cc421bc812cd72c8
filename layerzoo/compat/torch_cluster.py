"""Stands in for `torch_cluster`: clouds stored end to end, and edge lists of global rows.

Results have as many columns as there are edges, so each search and `fps` waits for the device.
`num_workers` is accepted, but torch's own thread count applies. This file is valid TorchScript.
"""

import torch
from torch import Tensor

from layerzoo.compat import _cluster
from layerzoo.compat._missing import refuse_other_names
from layerzoo.ops._checks import as_radius

__version__ = "1.6.3"
__all__ = ["fps", "grid_cluster", "knn", "knn_graph", "nearest", "radius", "radius_graph"]
__getattr__ = refuse_other_names("torch_cluster")


def knn(
    x: Tensor,
    y: Tensor,
    k: int,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """(2, E): each row of `y` above its k nearest rows of `x`, nearest first."""
    return _edges(x, y, batch_x, batch_y, batch_size, k, None, cosine, False, "target_to_source")


def knn_graph(
    x: Tensor,
    k: int,
    batch: Tensor | None = None,
    loop: bool = False,
    flow: str = "source_to_target",
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """(2, E): each point's k nearest, as [neighbour, centre] in the default flow."""
    return _edges(x, x, batch, batch, batch_size, k, None, cosine, not loop, flow)


def radius(
    x: Tensor,
    y: Tensor,
    r: float,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    max_num_neighbors: int = 32,
    num_workers: int = 1,
    batch_size: int | None = None,
    ignore_same_index: bool = False,
) -> Tensor:
    """(2, E): each row of `y` above the lowest rows of `x` that are closer than r."""
    if not torch.jit.is_scripting():
        r = as_radius(r)
    k, flow = max_num_neighbors, "target_to_source"
    return _edges(x, y, batch_x, batch_y, batch_size, k, r, False, ignore_same_index, flow)


def radius_graph(
    x: Tensor,
    r: float,
    batch: Tensor | None = None,
    loop: bool = False,
    max_num_neighbors: int = 32,
    flow: str = "source_to_target",
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """(2, E): the pairs closer than r, as [neighbour, centre] in the default flow."""
    if not torch.jit.is_scripting():
        r = as_radius(r)
    return _edges(x, x, batch, batch, batch_size, max_num_neighbors, r, False, not loop, flow)


def fps(
    src: Tensor,
    batch: Tensor | None = None,
    ratio: float | Tensor | None = None,
    random_start: bool = True,
    batch_size: int | None = None,
    ptr: Tensor | list[int] | None = None,
) -> Tensor:
    """The rows of `ceil(ratio * n)` farthest-point samples of each cloud. `ratio` defaults to 0.5.

    `ptr` holds the first row of each cloud and then the number of rows; it overrides `batch`.
    """
    if not torch.jit.is_scripting():  # noqa: SIM102
        if not _is_recorded():
            share = 0.5 if ratio is None else ratio
            return _cluster.samples(src, batch, batch_size, ptr, share, random_start)
    if isinstance(ratio, Tensor):
        ratios = ratio
    elif ratio is None:
        ratios = torch.full((), 0.5, device="cpu")
    else:
        ratios = torch.full((), ratio, dtype=torch.float64, device="cpu")
    offsets: Tensor | None = None
    if isinstance(ptr, Tensor):
        offsets = ptr
    elif ptr is not None:
        offsets = torch.tensor(ptr, device="cpu")
    return torch.ops.layerzoo_compat.samples(src, batch, batch_size, offsets, ratios, random_start)


def nearest(
    x: Tensor, y: Tensor, batch_x: Tensor | None = None, batch_y: Tensor | None = None
) -> Tensor:
    """(N,): for each row of `x`, the nearest row of `y` in the same cloud."""
    if not torch.jit.is_scripting():  # noqa: SIM102
        if not _is_recorded():
            return _cluster.nearest(x, y, batch_x, batch_y)
    return torch.ops.layerzoo_compat.nearest(x, y, batch_x, batch_y)


def grid_cluster(
    pos: Tensor, size: Tensor, start: Tensor | None = None, end: Tensor | None = None
) -> Tensor:
    """(N,): the number of each point's cell, in a grid whose first axis counts fastest.

    The grid reaches from `start` to `end`, by default the corners of the points' bounding box.
    """
    points = pos.unsqueeze(1) if pos.dim() == 1 else pos.flatten(1)
    _check_axes("size", size, points)
    _check_axes("start", start, points)
    _check_axes("end", end, points)
    if points.size(0) == 0:
        return points.new_empty(0, dtype=torch.int64)
    lowest = points.amin(0) if start is None else start.flatten()
    highest = points.amax(0) if end is None else end.flatten()
    extents = ((highest - lowest) / size.flatten()).long() + 1
    strides = torch.nn.functional.pad(extents[:-1], [1, 0], value=1.0).cumprod(0)
    return (((points - lowest) / size.flatten()).long() * strides).sum(1)


def _check_axes(name: str, values: Tensor | None, points: Tensor) -> None:
    if values is not None and values.numel() != points.size(1):
        raise ValueError(
            f"{name} must have an entry for each of {points.size(1)} axes, got {values.numel()}"
        )


def _edges(
    x: Tensor,
    y: Tensor,
    batch_x: Tensor | None,
    batch_y: Tensor | None,
    batch_size: int | None,
    k: int,
    r: float | None,
    cosine: bool,
    skip_self: bool,
    flow: str,
) -> Tensor:
    arguments = x, y, batch_x, batch_y, batch_size, k, r, cosine, skip_self, flow
    if not torch.jit.is_scripting():  # noqa: SIM102
        if not _is_recorded():
            return _cluster.edges(*arguments)
    return torch.ops.layerzoo_compat.edges(*arguments)


def _is_recorded() -> bool:
    """Otherwise the trip through the dispatcher is spared."""
    return torch.compiler.is_compiling() or torch._C._is_tracing()
