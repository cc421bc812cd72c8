"""Stands in for `torch_scatter.composite`: softmax and its kin within groups."""

import math

import torch
from torch import Tensor

from layerzoo.compat.torch_scatter import _fold
from layerzoo.compat.torch_scatter.utils import broadcast
from layerzoo.ops import softmax_by_index


def scatter_softmax(
    src: Tensor, index: Tensor, dim: int = -1, dim_size: int | None = None
) -> Tensor:
    """The softmax within each group, shaped like `src`."""
    dim = _fold.checked_dim(src, index, dim)
    count = _fold.group_count(index, dim, None, dim_size)
    if not torch.jit.is_scripting():  # noqa: SIM102
        if _fold.fits_kernels(src, index, dim):
            shares = softmax_by_index(src.movedim(dim, 0), index.flatten(), count)
            return _fold.put_back(shares, src, dim)
    return scatter_log_softmax(src, index, dim, 0.0, count).exp()


def scatter_log_softmax(
    src: Tensor, index: Tensor, dim: int = -1, eps: float = 1e-12, dim_size: int | None = None
) -> Tensor:
    """The logarithm of `scatter_softmax`."""
    dim = _fold.checked_dim(src, index, dim)
    count = _fold.group_count(index, dim, None, dim_size)
    shifted = src - _handed_back(_peaks(src, index, dim, count), src, index, dim)
    sums = _fold.total(shifted.exp(), index, dim, count)
    return shifted - (_handed_back(sums, src, index, dim) + eps).log()


def scatter_logsumexp(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    eps: float = 1e-12,
) -> Tensor:
    """`log(sum(exp(src)))` of each group and `out`, and 0 in place of -inf."""
    dim = _fold.checked_dim(src, index, dim)
    count = _fold.group_count(index, dim, out, dim_size)
    peaks = _peaks(src, index, dim, count)
    sums = _fold.total((src - _handed_back(peaks, src, index, dim)).exp(), index, dim, count)
    is_empty = sums == 0
    result = (sums.masked_fill(is_empty, 1) + eps).log() + peaks
    if out is None:
        return result
    before = out.clone()  # which the gradient needs
    joined = before.where(is_empty, torch.logaddexp(before, result))
    return out.copy_(joined.masked_fill(joined == -math.inf, 0))


def scatter_std(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    unbiased: bool = True,
) -> Tensor:
    """The standard deviation of each group. `out` joins the sum of squares."""
    dim = _fold.checked_dim(src, index, dim)
    count = _fold.group_count(index, dim, out, dim_size)
    means = _handed_back(_fold.mean(src, index, dim, count), src, index, dim)
    squares = _fold.total((src - means).square(), index, dim, count)
    if out is not None:
        squares = out.add_(squares)
    degrees = (_fold.sizes(src, index, dim, count) - int(unbiased)).clamp(min=1)
    return (squares / (degrees.to(squares.dtype) + 1e-6)).sqrt()


def _peaks(src: Tensor, index: Tensor, dim: int, count: int) -> Tensor:
    """What to subtract before `exp`; it cancels, so it needs no gradient."""
    if not src.is_floating_point():
        raise ValueError("src must hold floating point numbers")
    peaks = _fold.extreme(src.detach(), index, dim, count, False)[0]
    return peaks.masked_fill(peaks == -math.inf, 0)


def _handed_back(folded: Tensor, src: Tensor, index: Tensor, dim: int) -> Tensor:
    return folded.gather(dim, broadcast(index.long(), src, dim))
