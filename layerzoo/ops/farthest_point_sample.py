"""Exact farthest point sampling, for padded and for packed batches."""

import torch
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
from layerzoo.ops._registry import define
from layerzoo.reference.farthest_point_sample import farthest_point_sample as sample_plainly
from layerzoo.reference.farthest_point_sample import (
    farthest_point_sample_packed as sample_packed_plainly,
)


def farthest_point_sample(
    points: Tensor, count: int, *, start: int | Tensor = 0, lengths: Tensor | None = None
) -> Tensor:
    """Picks points one by one, each the farthest from those picked before it.

    Ties go to the lowest index, and no index repeats. A point with a NaN or inf coordinate is never
    picked. The samples are the first `count` of any longer run.

    Args:
        points: (B, N, D).
        count: how many to pick from each cloud.
        start: the first sample, an int or (B,). If it is no valid point, the first valid one is.
        lengths: (B,), how many points each cloud holds.

    Returns:
        (B, count) int64 indices, padded with -1 where a cloud runs out of points.
    """
    check_floats("points", points, "B", "N", "D")
    check_lengths("lengths", lengths, points)
    start, starts = _split_start(start, points.shape[0])
    check_same_device(points=points, start=starts, lengths=lengths)
    return _sample(_widen(points), as_count("count", count), start, starts, lengths)


def farthest_point_sample_packed(
    points: Tensor,
    offsets: Tensor,
    sample_offsets: Tensor,
    *,
    total: int,
    max_length: int,
    start: int | Tensor = 0,
) -> Tensor:
    """`farthest_point_sample` for clouds stored end to end, each with its own count.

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
    check_indices("offsets", offsets, "B + 1")
    if offsets.shape[0] == 0:
        raise ValueError("offsets must have shape (B + 1,), got (0,)")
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
    reference=lambda points, count, start, starts, lengths: sample_plainly(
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
        sample_packed_plainly(
            points, offsets, sample_offsets, total, start if starts is None else starts
        )
    ),
    fake=lambda points, _, __, total, *rest: points.new_empty((total,), dtype=torch.int64),
)
