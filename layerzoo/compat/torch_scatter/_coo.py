"""The scatter functions along the last dimension of `index`, which need not be sorted here."""

from torch import Tensor

from layerzoo.compat.torch_scatter._scatter import (
    scatter,
    scatter_max,
    scatter_mean,
    scatter_min,
    scatter_sum,
)
from layerzoo.compat.torch_scatter.utils import broadcast


def segment_coo(
    src: Tensor,
    index: Tensor,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """See `scatter`."""
    return scatter(src, index, index.dim() - 1, out, dim_size, reduce)


def segment_sum_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """See `scatter_sum`."""
    return scatter_sum(src, index, index.dim() - 1, out, dim_size)


def segment_mean_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """See `scatter_mean`."""
    return scatter_mean(src, index, index.dim() - 1, out, dim_size)


def segment_min_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """See `scatter_min`."""
    return scatter_min(src, index, index.dim() - 1, out, dim_size)


def segment_max_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """See `scatter_max`."""
    return scatter_max(src, index, index.dim() - 1, out, dim_size)


def gather_coo(src: Tensor, index: Tensor, out: Tensor | None = None) -> Tensor:
    """The entry of `src` for each of `index`."""
    dim, shape = index.dim() - 1, list(src.shape)
    shape[dim] = index.size(dim)
    gathered = src.gather(dim, broadcast(index.long(), src.new_empty(1).expand(shape), dim))
    return gathered if out is None else out.copy_(gathered)
