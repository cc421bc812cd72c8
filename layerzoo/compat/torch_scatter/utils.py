"""Stands in for `torch_scatter.utils`."""

from torch import Tensor


def broadcast(src: Tensor, other: Tensor, dim: int) -> Tensor:
    """`src` in the shape of `other`. A vector lies along `dim`, and anything else starts at 0."""
    shape = list(src.shape)
    if src.dim() == 1:
        shape = [1] * (dim % other.dim()) + shape
    return src.reshape(shape + [1] * (other.dim() - len(shape))).expand_as(other)
