"""The reductions behind all of torch_scatter's functions.

Floats grouped by one vector go to layerzoo's kernels. The rest, and everything under TorchScript,
goes to torch's own scatter.
"""

import torch
from torch import Tensor

from layerzoo.compat.torch_scatter.utils import broadcast
from layerzoo.ops._checks import check_indices, check_same_device
from layerzoo.ops.segments import as_rows, group_rows, max_segments, reduce_by_index


def checked_dim(src: Tensor, index: Tensor, dim: int) -> int:
    if not torch.jit.is_scripting():
        check_indices("index", index)
        check_same_device(src=src, index=index)
    if dim < -src.dim() or dim >= src.dim():
        raise IndexError(f"dim must be one of src's {src.dim()} dimensions, got {dim}")
    if index.dim() == 1 and index.size(0) != 1 and index.size(0) != src.size(dim):
        raise ValueError(f"index must have src's length {src.size(dim)}, got {index.size(0)}")
    return dim % src.dim()


def group_count(index: Tensor, dim: int, out: Tensor | None, dim_size: int | None) -> int:
    """Waits for the device, unless `out` or `dim_size` is given."""
    if out is not None:
        return out.size(dim)
    if dim_size is not None:
        return dim_size
    return 0 if index.numel() == 0 else int(index.max()) + 1


def fits_kernels(src: Tensor, index: Tensor, dim: int) -> bool:
    """Whether `src` holds floats, and `index` extends along `dim` alone."""
    is_along = index.dim() == 1 or (index.dim() > dim and index.size(dim) == index.numel())
    return src.is_floating_point() and is_along and index.numel() == src.size(dim)


def put_back(rows: Tensor, src: Tensor, dim: int) -> Tensor:
    """Undoes `as_rows(src.movedim(dim, 0))`, for any number of rows."""
    shape = [rows.size(0)] + list(src.shape[:dim]) + list(src.shape[dim + 1 :])  # noqa: RUF005
    return rows.view(shape).movedim(0, dim).contiguous()


def total(src: Tensor, index: Tensor, dim: int, count: int) -> Tensor:
    if not torch.jit.is_scripting():  # noqa: SIM102
        # For wider types, torch's atomic additions are as quick, and need no sorting first.
        if src.element_size() == 2 and fits_kernels(src, index, dim):
            return by_kernels(src, index, dim, count, "sum")
    wide = _widened(src)
    sums = wide.new_zeros(resized(src, dim, count))
    return sums.scatter_add_(dim, broadcast(index.long(), src, dim), wide).to(src.dtype)


def mean(src: Tensor, index: Tensor, dim: int, count: int, rounding: str = "floor") -> Tensor:
    if not torch.jit.is_scripting():  # noqa: SIM102
        if fits_kernels(src, index, dim):
            return by_kernels(src, index, dim, count, "mean")
    sums = total(_widened(src), index, dim, count)
    return divided(sums, sizes(src, index, dim, count), rounding).to(src.dtype)


def product(src: Tensor, index: Tensor, dim: int, count: int) -> Tensor:
    ones = src.new_ones(resized(src, dim, count))
    return ones.scatter_reduce(dim, broadcast(index.long(), src, dim), src, "prod")


def extreme(
    src: Tensor, index: Tensor, dim: int, count: int, smallest: bool
) -> tuple[Tensor, Tensor]:
    """The values and their first places; an empty group has 0 and `src.size(dim)`."""
    if not torch.jit.is_scripting():  # noqa: SIM102
        if fits_kernels(src, index, dim):
            offsets, order = group_rows(index.flatten(), count, will_sum=False)
            return extreme_of_segments(src, dim, offsets, order, smallest)
    length, shape = src.size(dim), resized(src, dim, count)
    index, values = broadcast(index.long(), src, dim), src.detach()
    best = values.new_zeros(shape).scatter_reduce(
        dim, index, values, "amin" if smallest else "amax", include_self=False
    )
    places = broadcast(torch.arange(length, device=src.device), src, dim)
    places = places.masked_fill((values != best.gather(dim, index)) & ~values.isnan(), length)
    first = index.new_full(shape, length).scatter_reduce(dim, index, places, "amin")
    return torch.cat([src, src.new_zeros(resized(src, dim, 1))], dim).gather(dim, first), first


def extreme_of_segments(
    src: Tensor, dim: int, offsets: Tensor, order: Tensor, smallest: bool
) -> tuple[Tensor, Tensor]:
    values, rows = max_segments(as_rows(src.movedim(dim, 0)), offsets, order, smallest)
    places = rows.long().remainder(src.size(dim) + 1)  # of -1 too
    return put_back(values, src, dim), put_back(places, src, dim)


def by_kernels(src: Tensor, index: Tensor, dim: int, count: int, reduce: str) -> Tensor:
    if dim == 0:
        return reduce_by_index(src, index.flatten(), count, reduce)
    return put_back(reduce_by_index(src.movedim(dim, 0), index.flatten(), count, reduce), src, dim)


def sizes(src: Tensor, index: Tensor, dim: int, count: int) -> Tensor:
    """How many elements each group has, but at least 1, in a shape that broadcasts."""
    index = broadcast(index.long(), src, dim)
    for axis in range(src.dim()):
        if axis != dim and index.stride(axis) == 0 and index.size(axis) > 1:
            index = index.narrow(axis, 0, 1)
    counts = index.new_zeros(resized(index, dim, count))
    return counts.scatter_add(dim, index, torch.ones_like(index)).clamp(min=1)


def divided(sums: Tensor, counts: Tensor, rounding: str = "floor") -> Tensor:
    return sums / counts if sums.is_floating_point() else sums.div(counts, rounding_mode=rounding)


def _widened(src: Tensor) -> Tensor:
    return src.float() if src.dtype in (torch.float16, torch.bfloat16) else src


def resized(src: Tensor, dim: int, size: int) -> list[int]:
    shape = list(src.shape)
    shape[dim] = size
    return shape
