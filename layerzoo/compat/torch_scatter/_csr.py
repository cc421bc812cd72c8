"""Reductions between consecutive pointers, along the last dimension of `indptr`.

A given `out` is overwritten.
"""

import torch
from torch import Tensor

from layerzoo.compat.torch_scatter import _fold
from layerzoo.compat.torch_scatter.utils import broadcast
from layerzoo.ops._checks import check_indices, check_same_device
from layerzoo.ops.segments import reduce_in_order
from layerzoo.reference.common import check_range


def segment_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None, reduce: str = "sum"
) -> Tensor:
    """The sum (or "add"), "mean", "min" or "max" of each segment, and 0 for an empty one."""
    if reduce == "add":
        reduce = "sum"
    if reduce not in ("sum", "mean", "min", "max"):
        raise ValueError(f"reduce must be sum, add, mean, min or max, got '{reduce}'")
    dim = _checked_dim(src, indptr)
    if not torch.jit.is_scripting():  # noqa: SIM102
        if dim == 0 and src.is_floating_point():
            return _written(reduce_in_order(src, indptr, _all_rows(src, indptr), reduce), out)
    if reduce in ("min", "max"):
        return _extreme(src, indptr, out, reduce == "min")[0]
    index, count = _segment_numbers(indptr, list(src.shape[: dim + 1])), indptr.size(dim) + 1
    if reduce == "sum":
        folded = _fold.total(src, index, dim, count)
    else:
        folded = _fold.mean(src, index, dim, count, "trunc")
    return _written(_inner(folded, dim), out)


def segment_sum_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """The sum of each segment."""
    return segment_csr(src, indptr, out, "sum")


def segment_mean_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """The mean of each segment, rounded toward 0 for integers."""
    return segment_csr(src, indptr, out, "mean")


def segment_min_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Each segment's minimum and its first place; an empty one has 0 and the length of `src`."""
    return _extreme(src, indptr, out, True)


def segment_max_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Each segment's maximum and its first place; an empty one has 0 and the length of `src`."""
    return _extreme(src, indptr, out, False)


def gather_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Repeats each entry of `src` over its segment. Without `out`, it waits for the device."""
    dim = _checked_dim(src, indptr)
    if src.size(dim) != indptr.size(dim) - 1:
        raise ValueError(f"src must have an entry for each segment, got {src.size(dim)}")
    shape = list(src.shape)
    shape[dim] = int(indptr.max()) if out is None else out.size(dim)
    spare = src.new_zeros(_fold.resized(src, dim, 1))
    index = broadcast(_segment_numbers(indptr, shape[: dim + 1]), spare.expand(shape), dim)
    return _written(torch.cat([spare, src, spare], dim).gather(dim, index), out)


def _extreme(
    src: Tensor, indptr: Tensor, out: Tensor | None, smallest: bool
) -> tuple[Tensor, Tensor]:
    dim = _checked_dim(src, indptr)
    if not torch.jit.is_scripting():  # noqa: SIM102
        if dim == 0 and src.is_floating_point():
            found = _fold.extreme_of_segments(src, 0, indptr, _all_rows(src, indptr), smallest)
            return _written(found[0], out), found[1]
    index = _segment_numbers(indptr, list(src.shape[: dim + 1]))
    values, places = _fold.extreme(src, index, dim, indptr.size(dim) + 1, smallest)
    return _written(_inner(values, dim), out), _inner(places, dim)


def _checked_dim(src: Tensor, indptr: Tensor) -> int:
    if not torch.jit.is_scripting():
        check_indices("indptr", indptr)
        check_same_device(src=src, indptr=indptr)
    if indptr.dim() == 0 or indptr.dim() > src.dim() or indptr.size(-1) == 0:
        raise ValueError(
            f"indptr must have 1 to {src.dim()} dimensions and a pointer, got {list(indptr.shape)}"
        )
    return indptr.dim() - 1


def _all_rows(src: Tensor, indptr: Tensor) -> Tensor:
    """Given an order, the kernels let the first segment start after row 0."""
    return torch.arange(src.shape[0], device=indptr.device)


def _segment_numbers(indptr: Tensor, shape: list[int]) -> Tensor:
    """Counted from 1, between two spare segments for the elements outside."""
    if not torch.jit.is_scripting():
        check_range("indptr", indptr, 0, shape[-1], ValueError)
        check_range("the steps of indptr", indptr.diff(), 0, shape[-1], ValueError)
    places = torch.arange(shape[-1], device=indptr.device).expand(shape)
    pointers = indptr.expand(list(shape[:-1]) + [-1])  # noqa: RUF005
    return torch.searchsorted(pointers.contiguous(), places.contiguous(), right=True)


def _inner(folded: Tensor, dim: int) -> Tensor:
    return folded.narrow(dim, 1, folded.size(dim) - 2).contiguous()


def _written(result: Tensor, out: Tensor | None) -> Tensor:
    return result if out is None else out.copy_(result)
