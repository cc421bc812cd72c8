"""Searches and sampling with the signatures and padding of `pytorch3d.ops`."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from layerzoo import ops
from layerzoo.compat._common import first_in_ball, past_length
from layerzoo.compat._missing import refuse_other_names
from layerzoo.compat.pytorch3d._manhattan import manhattan_knn
from layerzoo.ops._checks import as_count, check_floats, check_indices, check_lengths, check_tensor
from layerzoo.reference import gather as reference

__getattr__ = refuse_other_names("pytorch3d.ops")


class _KNN(NamedTuple):
    dists: Tensor
    idx: Tensor
    knn: Tensor | None


def knn_points(
    p1: Tensor,
    p2: Tensor,
    lengths1: Tensor | None = None,
    lengths2: Tensor | None = None,
    norm: int = 2,
    K: int = 1,
    version: int = -1,
    return_nn: bool = False,
    return_sorted: bool = True,
) -> _KNN:
    """The K nearest points of `p2` (B, P2, D) to each of `p1` (B, P1, D), nearest first.

    `dists` and `idx` are (B, P1, K), and 0 in padding. Distances are squared for `norm=2`, and
    Manhattan for `norm=1`. `version` and `return_sorted=False` only permit another kernel or
    order, so the result is right for every value.
    """
    if norm == 2:
        index, dists = ops.knn(p1, p2, K, query_lengths=lengths1, lengths=lengths2)
    elif norm == 1:
        index, dists = manhattan_knn(p1, p2, K, lengths1, lengths2)
    else:
        raise ValueError(f"norm must be 1 or 2, got {norm!r}")
    # Padding is told by the lengths and not by the index, so that a NaN point keeps distance inf.
    if lengths1 is not None:
        dists = dists.masked_fill(past_length(lengths1, p1.shape[1]).unsqueeze(2), 0)
    if (spare := _spare_slots(p2, K, lengths2)) is not None:
        dists = dists.masked_fill(spare, 0)
    idx = index.clamp(min=0)
    return _KNN(dists, idx, knn_gather(p2, idx, lengths2) if return_nn else None)


def knn_gather(x: Tensor, idx: Tensor, lengths: Tensor | None = None) -> Tensor:
    """(B, M, U) and (B, L, K) to (B, L, K, U), with zeros in the slots from `lengths[b]` on."""
    check_tensor("x", x, "B", "M", "U")
    check_indices("idx", idx, x.shape[0], "L", "K")
    check_lengths("lengths", lengths, x)
    if (spare := _spare_slots(x, idx.shape[2], lengths)) is not None:
        idx = idx.masked_fill(spare, -1)
    return (ops.gather_neighbors if x.is_floating_point() else reference.gather_neighbors)(x, idx)


def ball_query(
    p1: Tensor,
    p2: Tensor,
    lengths1: Tensor | None = None,
    lengths2: Tensor | None = None,
    K: int = 500,
    radius: float = 0.2,
    return_nn: bool = True,
    skip_points_outside_cube: bool = False,
) -> _KNN:
    """The first K points of `p2` inside each ball around `p1`, with their squared distances.

    Padding is index -1, distance 0 and coordinates 0. `skip_points_outside_cube` is a speed hint
    that changes no result.
    """
    idx, dists = first_in_ball(p1, p2, radius, K, lengths1, lengths2)
    neighbors = ops.gather_neighbors(p2, idx) if return_nn else None
    return _KNN(dists.nan_to_num_(posinf=0.0), idx, neighbors)


def sample_farthest_points(
    points: Tensor,
    lengths: Tensor | None = None,
    K: int | Sequence[int] | Tensor = 50,
    random_start_point: bool = False,
) -> tuple[Tensor, Tensor]:
    """Float32 samples (B, max K, D) and their indices, padded with zeros and -1.

    K is one count, or one for each cloud. Reading the largest from a CUDA tensor synchronises.
    """
    check_floats("points", points, "B", "N", "D")
    check_lengths("lengths", lengths, points)
    clouds, size, _ = points.shape
    start: int | Tensor = 0
    if random_start_point:
        start = torch.randint(2**62, (clouds,), device=points.device)
        start = start % (max(size, 1) if lengths is None else lengths.clamp(min=1))
    if isinstance(K, Sequence | Tensor):
        counts = torch.as_tensor(K, dtype=torch.int64, device=points.device)
        check_indices("K", counts, clouds)
        listed = K.tolist() if isinstance(K, Tensor) else K
        most = max([0, *(as_count("each of K", count) for count in listed)])
        idx = ops.farthest_point_sample(points, most, start=start, lengths=lengths)
        idx = idx.masked_fill(past_length(counts, most), -1)
    else:
        idx = ops.farthest_point_sample(points, K, start=start, lengths=lengths)
    return ops.gather_neighbors(points, idx).float(), idx


def _spare_slots(points: Tensor, k: int, lengths: Tensor | None) -> Tensor | None:
    """A mask for (B, M, k) of the slots that the clouds are too small to fill, if any can be."""
    if lengths is not None:
        return past_length(lengths, k).unsqueeze(1)
    if k > points.shape[1]:
        return torch.arange(k, device=points.device) >= points.shape[1]
    return None
