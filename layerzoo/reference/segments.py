"""The reductions over runs of rows in plain PyTorch, by way of each row's segment number."""

import torch
import torch.nn.functional as F
from torch import Tensor

from layerzoo.reference.common import check_range, widen


def group_rows(index: Tensor, count: int) -> tuple[Tensor, Tensor]:
    check_range("index", index, -1, count - 1)
    keys, order = index.long().sort(stable=True)
    return torch.searchsorted(keys, torch.arange(count + 1, device=index.device)), order


def sum_segments(values: Tensor, offsets: Tensor, order: Tensor | None, mean: bool) -> Tensor:
    sums = _fold(widen(values), _bins(offsets, order, values.shape[0]), offsets, "sum")[1:-1]
    return (sums / _lengths(offsets) if mean else sums).to(values.dtype)


def max_segments(
    values: Tensor, offsets: Tensor, order: Tensor | None, smallest: bool
) -> tuple[Tensor, Tensor]:
    rows = values.shape[0]
    bins = _bins(offsets, order, rows)
    wide = widen(values.detach())
    best = _fold(wide, bins, offsets, "amin" if smallest else "amax")
    numbers = torch.arange(1, rows + 1, device=values.device).unsqueeze(1)
    candidates = numbers.where((wide == best[bins]) | wide.isnan(), rows + 1)
    first = _fold(candidates, bins, offsets, "amin")[1:-1]  # 0 in an empty segment
    return F.pad(values, (0, 0, 1, 0)).gather(0, first), (first - 1).to(torch.int32)


def softmax_segments(values: Tensor, offsets: Tensor, order: Tensor | None) -> Tensor:
    bins = _bins(offsets, order, values.shape[0])
    is_inside = ((bins > 0) & (bins < offsets.shape[0])).unsqueeze(1)
    wide = widen(values).where(is_inside, 0)
    terms = (wide - _fold(wide.detach(), bins, offsets, "amax")[bins]).exp()
    return (terms / _fold(terms, bins, offsets, "sum")[bins]).where(is_inside, 0).to(values.dtype)


def spread_segments(
    folded: Tensor,
    offsets: Tensor,
    order: Tensor | None,
    winners: Tensor | None,
    rows: int,
    mean: bool,
) -> Tensor:
    bins = _bins(offsets, order, rows)
    shares = (widen(folded) / _lengths(offsets)).to(folded.dtype) if mean else folded
    spread = F.pad(shares, (0, 0, 1, 1))[bins]
    if winners is None:
        return spread
    numbers = torch.arange(rows, device=folded.device).unsqueeze(1)
    return spread.where(F.pad(winners, (0, 0, 1, 1))[bins] == numbers, 0)


def _bins(offsets: Tensor, order: Tensor | None, rows: int) -> Tensor:
    """Each row's segment plus one, so 0 before the first segment and B + 1 after the last."""
    check_range("offsets", offsets, 0, rows, ValueError)
    check_range("the steps of offsets", offsets.diff(), 0, rows, ValueError)
    if order is None:
        check_range("the first of offsets", offsets[:1], 0, 0, ValueError)
    positions = torch.arange(rows, device=offsets.device)
    bins = torch.searchsorted(offsets.long().contiguous(), positions, right=True)
    return bins if order is None else bins.scatter(0, order, bins)


def _fold(values: Tensor, bins: Tensor, offsets: Tensor, reduce: str) -> Tensor:
    zeros = values.new_zeros(offsets.shape[0] + 1, values.shape[1])
    index = bins.unsqueeze(1).expand_as(values)
    return zeros.scatter_reduce(0, index, values, reduce, include_self=reduce == "sum")


def _lengths(offsets: Tensor) -> Tensor:
    return offsets.diff().clamp(min=1).unsqueeze(1)
