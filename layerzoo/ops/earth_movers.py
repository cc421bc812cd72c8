"""The earth mover's distance: the cost of the best one-to-one matching of two clouds."""

import warnings
from typing import Any

import torch
from torch import Tensor

from layerzoo.ops._checks import as_positive
from layerzoo.ops._pairs import checked_pair
from layerzoo.ops._registry import define
from layerzoo.ops._transforms import is_transformed
from layerzoo.ops.gather import gather_neighbors
from layerzoo.reference import matching as reference
from layerzoo.reference.pairs import reduce_pairs


def earth_movers_distance(
    x: Tensor, y: Tensor, *, tolerance: float = 0.01, reduction: str = "mean"
) -> Tensor:
    """The mean Euclidean distance under the best one-to-one matching of two clouds.

    The result is the cost of a real matching, so it is never too low, and is proven to be at most
    `1 + tolerance` times the exact distance. Where rounding prevents the proof, a `RuntimeWarning`
    gives the bound that does hold. Learning that takes one wait for the GPU; in a CUDA graph, under
    `torch.compile` and under `torch.func`, nothing waits and the kernel prints the bound instead.

    The gradient, in both clouds, is that of the matching. Memory is linear in N.

    Args:
        x, y: (B, N, D), both.
        tolerance: the relative error to prove for each pair.
        reduction: "mean", "sum" or "none", over the batch. Empty clouds give 0.

    Returns:
        A scalar, or (B,) with `reduction="none"`; float32 for half types.
    """
    x, y = checked_pair(x, y, None, None, reduction)
    offset = x - gather_neighbors(y, best_matching(x, y, tolerance))
    distance = torch.linalg.vector_norm(offset, dim=2).sum(dim=1) / torch.sym_max(x.shape[1], 1)
    return reduce_pairs(distance, None, None, reduction)


def best_matching(x: Tensor, y: Tensor, tolerance: float) -> Tensor:
    """(B, N): the row of `y` for each row of `x`, for clouds that `checked_pair` returned."""
    tolerance = as_positive("tolerance", tolerance)
    if x.shape[1] != y.shape[1]:
        raise ValueError(
            f"a one-to-one matching needs clouds of equal size, got {x.shape[1]} and {y.shape[1]} "
            "points; sample them to one size, or use sinkhorn_divergence"
        )
    can_read = _can_read(x)
    match: Tensor
    match, error = _match(x, y, tolerance, not can_read)
    if can_read and (unproven := error > tolerance).any():
        warnings.warn(
            f"earth_movers_distance proved a relative error of {float(error.max()):.3g}, not "
            f"{tolerance:.3g}, for {int(unproven.sum())} of {len(error)} pairs. Either a point is "
            f"not finite, or {x.dtype} can't resolve that share of the distance: raise tolerance"
            + (" or pass float64 points" if x.dtype == torch.float32 else ""),
            RuntimeWarning,
            stacklevel=3,
        )
    return match


def _can_read(tensor: Tensor) -> bool:
    """Whether Python will see this call's values, and runs again for the next call."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or is_transformed():
        return False
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.is_meta:
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def _fake(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape[:2], dtype=torch.int64), x.new_empty(x.shape[0])


_match = define(
    "match_points(Tensor x, Tensor y, float tolerance, bool print_failure) "
    "-> (Tensor match, Tensor error)",
    library="matching",
    reference=reference.match_points,
    fake=_fake,
    per_cloud=True,
)
