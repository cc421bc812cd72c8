"""Exact farthest point sampling, for padded and for packed batches."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layerzoo.ops._checks import (
    ANY_SIGN,
    as_count,
    check_floats,
    check_indices,
    check_lengths,
    check_same_device,
    wide_type,
)
from layerzoo.ops._packed import check_offsets, is_packed, refuse_lengths, refuse_offsets
from layerzoo.ops._registry import define
from layerzoo.reference import farthest_point_sample as reference
from layerzoo.reference.common import check_range

_NO_USE_FOR_CAPACITY = "capacity goes with offsets and a count of shape (B,)"


def farthest_point_sample(
    points: Tensor,
    count: int | Tensor,
    *,
    start: int | Tensor = 0,
    lengths: Tensor | None = None,
    offsets: Tensor | None = None,
    capacity: int | None = None,
) -> Tensor:
    """Picks points one by one, each the farthest from those picked before it.

    Ties go to the lowest index, and no index repeats. A point with a NaN or inf coordinate is never
    picked. The samples are the first `count` of any longer run.

    Args:
        points: (B, N, D), or packed (P, D).
        count: how many to pick from each cloud. With `offsets` it may be (B,), and the call then
            waits for the device once, to learn their sum.
        start: the first sample, an int or (B,), counted from the cloud's first point. If it is no
            valid point, the first valid one is.
        lengths: (B,), how many points each padded cloud holds.
        offsets: (B + 1,), where each packed cloud starts, and the last one ends.
        capacity: the length of the result for a `count` of shape (B,), at least their sum. It
            spares the wait; the slots past the sum are -1.

    Returns:
        int64 indices, padded with -1 where a cloud runs out of points: (B, count), or for a packed
        batch its rows, cloud after cloud, of shape (sum of counts,).
    """
    if offsets is not None and is_packed(points):
        refuse_lengths(lengths=lengths)
        return _sample_as_rows(points, count, start, offsets, capacity)
    if offsets is not None or capacity is not None:
        refuse_offsets(offsets=offsets)
        raise ValueError(_NO_USE_FOR_CAPACITY)
    if is_packed(points):
        refuse_lengths(lengths=lengths)
        return farthest_point_sample(points.unsqueeze(0), count, start=start).squeeze(0)
    check_floats("points", points, "B", "N", "D")
    check_lengths("lengths", lengths, points)
    start, starts = _split_start(start, points.shape[0])
    check_same_device(points=points, start=starts, lengths=lengths)
    return _sample(_widen(points), as_count("count", count), start, starts, lengths)


def _sample_as_rows(
    points: Tensor, count: int | Tensor, start: int | Tensor, offsets: Tensor, capacity: int | None
) -> Tensor:
    check_floats("points", points)
    check_offsets("offsets", offsets)
    clouds = offsets.shape[0] - 1
    start, starts = _split_start(start, clouds)
    check_same_device(points=points, offsets=offsets, start=starts)
    if not isinstance(count, Tensor) or count.dim() == 0:
        if capacity is not None:
            raise ValueError(_NO_USE_FOR_CAPACITY)
        return _sample_rows(_widen(points), offsets, as_count("count", count), None, start, starts)

    check_indices("count", count, clouds)
    check_same_device(points=points, count=count)
    check_range("count", count, 0, torch.iinfo(torch.int32).max, ValueError)
    sample_offsets = F.pad(count.cumsum(0), (1, 0))
    if capacity is None:
        room: Any = sample_offsets[-1].item()
        torch._check(room >= 0)  # for torch.export, which can't see the value
    else:
        room = as_count("capacity", capacity)
        check_range("the sum of count", sample_offsets[-1], 0, room, ValueError)
    return _sample_rows(_widen(points), offsets, room, sample_offsets, start, starts)


def farthest_point_sample_packed(
    points: Tensor,
    offsets: Tensor,
    sample_offsets: Tensor,
    *,
    total: int,
    max_length: int,
    start: int | Tensor = 0,
) -> Tensor:
    """`farthest_point_sample` for `compat`, which knows a bound on the lengths of packed clouds.

    Args:
        points: (N, D).
        offsets: (B + 1,). Cloud b is `points[offsets[b] : offsets[b + 1]]`.
        sample_offsets: (B + 1,), rising from 0 to `total`: where each cloud's samples go.
        total: the number of samples of all clouds.
        max_length: no cloud is longer. The tighter this bound, the faster.
        start: an int or (B,), local to the cloud.

    Returns:
        (total,) int64 indices, local to their cloud, and -1 where it runs out of points.
    """
    check_floats("points", points, "N", "D")
    check_offsets("offsets", offsets)
    check_indices("sample_offsets", sample_offsets, offsets.shape[0])
    start, starts = _split_start(start, offsets.shape[0] - 1)
    check_same_device(points=points, offsets=offsets, sample_offsets=sample_offsets, start=starts)
    sizes = as_count("total", total), as_count("max_length", max_length)
    return _sample_packed(_widen(points), offsets, sample_offsets, *sizes, start, starts)


def _split_start(start: int | Tensor, clouds: int) -> tuple[int, Tensor | None]:
    """One start for all clouds needs no tensor, and so no copy to the device."""
    if isinstance(start, Tensor):
        check_indices("start", start, clouds)
        return 0, start
    return as_count("start", start, ANY_SIGN), None


def _widen(points: Tensor) -> Tensor:
    dtype = wide_type(points.dtype)
    return points if points.dtype == dtype else points.detach().to(dtype)


_sample = define(
    "farthest_point_sample(Tensor points, SymInt count, SymInt start, Tensor? starts,"
    " Tensor? lengths) -> Tensor",
    library="farthest_point_sample",
    reference=lambda points, count, start, starts, lengths: reference.farthest_point_sample(
        points, count, start if starts is None else starts, lengths
    ),
    fake=lambda points, count, *_: points.new_empty((points.shape[0], count), dtype=torch.int64),
    per_cloud=True,
)

_sample_packed = define(
    "farthest_point_sample_packed(Tensor points, Tensor offsets, Tensor sample_offsets,"
    " SymInt total, SymInt max_length, SymInt start, Tensor? starts) -> Tensor",
    library="farthest_point_sample",
    reference=lambda points, offsets, sample_offsets, total, _, start, starts: (
        reference.farthest_point_sample_packed(
            points, offsets, sample_offsets, total, start if starts is None else starts
        )
    ),
    fake=lambda points, _, __, total, *rest: points.new_empty((total,), dtype=torch.int64),
)


def _fake_rows(
    points: Tensor, offsets: Tensor, count: int, sample_offsets: Tensor | None, *_: Any
) -> Tensor:
    total = (offsets.shape[0] - 1) * count if sample_offsets is None else count
    return points.new_empty((total,), dtype=torch.int64)


_sample_rows = define(
    "farthest_point_sample_rows(Tensor points, Tensor offsets, SymInt count,"
    " Tensor? sample_offsets, SymInt start, Tensor? starts) -> Tensor",
    library="farthest_point_sample",
    reference=reference.farthest_point_sample_rows,
    fake=_fake_rows,
)
