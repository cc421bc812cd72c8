"""Copies the features of each point's neighbours."""

from typing import Any

from torch import Tensor

from layerzoo.ops._checks import check_floats, check_indices, check_same_device
from layerzoo.ops._packed import is_packed
from layerzoo.ops._registry import define
from layerzoo.ops.scatter import scatter_slots
from layerzoo.reference import gather as reference


def gather_neighbors(features: Tensor, index: Tensor) -> Tensor:
    """Picks rows of `features`; an empty slot (-1) gives zeros and gets no gradient.

    Args:
        features: (B, N, C), or packed (P, C).
        index: (B, M) or (B, M, K); for packed features (Q,) or (Q, K).

    Returns:
        The shape of `index`, and then C.
    """
    if is_packed(features):
        check_indices("index", index)
        if index.dim() not in (1, 2):
            raise ValueError(
                f"index must have shape (Q,) or (Q, K) for features of shape (P, C), "
                f"got {tuple(index.shape)}"
            )
        return gather_neighbors(features.unsqueeze(0), index.unsqueeze(0)).squeeze(0)
    check_floats("features", features, "B", "N", "C")
    check_indices("index", index)
    clouds = features.shape[0]
    if index.dim() not in (2, 3) or index.shape[0] != clouds:
        raise ValueError(
            f"index must have shape ({clouds}, M) or ({clouds}, M, K), got {tuple(index.shape)}"
        )
    check_same_device(features=features, index=index)
    return _gather(features, index)


def _save(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    features, index = inputs
    ctx.save_for_backward(index)
    ctx.points = features.shape[1]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
    (index,) = ctx.saved_tensors
    return scatter_slots(grad, index, ctx.points), None


_gather = define(
    "gather_neighbors(Tensor features, Tensor index) -> Tensor",
    library="gather",
    reference=reference.gather_neighbors,
    fake=lambda features, index: features.new_empty(*index.shape, features.shape[2]),
    backward=_backward,
    setup_context=_save,
    per_cloud=True,
)
