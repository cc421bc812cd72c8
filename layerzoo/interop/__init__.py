"""Bring NumPy and CuPy code, and gradients computed by hand, into autograd."""

from layerzoo.interop._array_op import ArrayOp, array_op
from layerzoo.interop._check_gradient import check_gradient
from layerzoo.interop._convert import to_leaf, to_numpy
from layerzoo.interop._explain_gradient import explain_gradient
from layerzoo.interop._explicit_loss import explicit_loss

__all__ = [
    "ArrayOp",
    "array_op",
    "check_gradient",
    "explain_gradient",
    "explicit_loss",
    "to_leaf",
    "to_numpy",
]
