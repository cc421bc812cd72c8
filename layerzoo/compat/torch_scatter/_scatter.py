"""Reductions over the elements that share an index, in any order. A given `out` joins in."""

import torch
from torch import Tensor

from layerzoo.compat.torch_scatter import _fold


def scatter(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """The sum (or "add"), "mul", "mean", "min" or "max" of each group along `dim`."""
    if reduce in ("sum", "add"):
        return scatter_sum(src, index, dim, out, dim_size)
    if reduce == "mean":
        return scatter_mean(src, index, dim, out, dim_size)
    if reduce == "mul":
        return scatter_mul(src, index, dim, out, dim_size)
    if reduce not in ("min", "max"):
        raise ValueError(f"reduce must be sum, add, mul, mean, min or max, got '{reduce}'")
    if not torch.jit.is_scripting():
        dim = _fold.checked_dim(src, index, dim)
        if out is None and _fold.fits_kernels(src, index, dim):  # with no need for the places
            count = _fold.group_count(index, dim, out, dim_size)
            return _fold.by_kernels(src, index, dim, count, reduce)
    return _scatter_extreme(src, index, dim, out, dim_size, reduce == "min")[0]


def scatter_sum(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """The sum of each group."""
    dim = _fold.checked_dim(src, index, dim)
    count = _fold.group_count(index, dim, out, dim_size)
    sums = _fold.total(src, index, dim, count)
    return sums if out is None else out.add_(sums)


def scatter_mul(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """The product of each group, and 1 for an empty one."""
    dim = _fold.checked_dim(src, index, dim)
    count = _fold.group_count(index, dim, out, dim_size)
    products = _fold.product(src, index, dim, count)
    return products if out is None else out.mul_(products)


def scatter_mean(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """The mean of each group, floored for integers. `out` joins the sum but not the count."""
    dim = _fold.checked_dim(src, index, dim)
    count = _fold.group_count(index, dim, out, dim_size)
    if out is None:
        return _fold.mean(src, index, dim, count)
    sums = out + _fold.total(src, index, dim, count)
    return out.copy_(_fold.divided(sums, _fold.sizes(src, index, dim, count)))


def scatter_min(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Each group's minimum and its first place; an empty one has 0 and `src.size(dim)`."""
    return _scatter_extreme(src, index, dim, out, dim_size, True)


def scatter_max(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Each group's maximum and its first place; an empty one has 0 and `src.size(dim)`."""
    return _scatter_extreme(src, index, dim, out, dim_size, False)


def _scatter_extreme(
    src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | None, smallest: bool
) -> tuple[Tensor, Tensor]:
    dim = _fold.checked_dim(src, index, dim)
    count = _fold.group_count(index, dim, out, dim_size)
    values, places = _fold.extreme(src, index, dim, count, smallest)
    if out is None:
        return values, places
    stays = (places == src.size(dim)) | (out <= values if smallest else out >= values)
    return out.copy_(out.where(stays, values)), places.masked_fill(stays, src.size(dim))
