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
    match, error = best_matching(x, y, tolerance)
    distances = torch.linalg.vector_norm(x - gather_neighbors(y, match), dim=2)
    terms = torch.sym_max(x.shape[1] * (x.shape[0] if reduction == "mean" else 1), 1)
    result = (distances.sum(dim=1) if reduction == "none" else distances.sum()) / terms
    warn_if_unproven(error, tolerance)  # last, so that the launches above overlap the auction
    return result


def best_matching(x: Tensor, y: Tensor, tolerance: float) -> tuple[Tensor, Tensor]:
    """The row of `y` for each row of `x`, and each pair's proven error, after `checked_pair`."""
    tolerance = as_positive("tolerance", tolerance)
    if x.shape[1] != y.shape[1]:
        raise ValueError(
            f"a one-to-one matching needs clouds of equal size, got {x.shape[1]} and {y.shape[1]} "
            "points; sample them to one size, or use sinkhorn_divergence"
        )
    return _match(x, y, tolerance, not _can_read(x))


def warn_if_unproven(error: Tensor, tolerance: float) -> None:
    if _can_read(error) and (unproven := (error := error.cpu()) > tolerance).any():
        warnings.warn(
            f"earth_movers_distance proved a relative error of {float(error.max()):.3g}, not "
            f"{tolerance:.3g}, for {int(unproven.sum())} of {len(error)} pairs. Either a point is "
            f"not finite, or {error.dtype} can't resolve so fine a share: raise tolerance"
            + (" or pass float64 points" if error.dtype == torch.float32 else ""),
            RuntimeWarning,
            stacklevel=3,
        )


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
