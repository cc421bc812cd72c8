"""The debiased Sinkhorn divergence: optimal transport between clouds, blurred to a chosen scale."""

from typing import Any

from torch import Tensor

from layerzoo.ops._checks import as_number, as_positive
from layerzoo.ops._pairs import checked_pair
from layerzoo.ops._registry import define
from layerzoo.ops._transforms import without_derivative
from layerzoo.reference import sinkhorn as reference
from layerzoo.reference.pairs import reduce_pairs


def sinkhorn_divergence(
    x: Tensor,
    y: Tensor,
    *,
    blur: float = 0.05,
    scaling: float = 0.5,
    x_lengths: Tensor | None = None,
    y_lengths: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The cost of moving one cloud onto the other, with cost ½‖x − y‖² and uniform weights.

    It is 0 between equal clouds. Its gradient, in both clouds, is the one at convergence, and
    can't be differentiated again. Memory is linear in N + M.

    Args:
        x, y: (B, N, D) and (B, M, D).
        blur: the distance, in the points' units, below which detail fades; ε = blur².
        scaling: the ratio of each step's scale to the one before, from the diagonal of the pair's
            bounding box down to `blur`. Nearer to 1 is more accurate and slower.
        x_lengths, y_lengths: (B,). Rows past a cloud's length are never read.
        reduction: "mean", "sum" or "none", over the batch. A pair with an empty cloud gives 0 and
            is left out of the mean.

    Returns:
        A scalar, or (B,) with `reduction="none"`; float32 for half types.
    """
    x, y = checked_pair(x, y, x_lengths, y_lengths, reduction)
    blur, scaling = checked_schedule(blur, scaling)
    divergence, _, _ = _solve(x, y, x_lengths, y_lengths, blur, scaling)
    return reduce_pairs(divergence, x_lengths, y_lengths, reduction)


def checked_schedule(blur: float, scaling: float) -> tuple[float, float]:
    blur, scaling = as_positive("blur", blur), as_number("scaling", scaling)
    if not 0 < scaling < 1:
        raise ValueError(f"scaling must be above 0 and below 1, got {scaling}")
    return blur, scaling


def _fake(x: Tensor, y: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return x.new_empty(x.shape[0]), x.new_empty(x.shape), y.new_empty(y.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*inputs[:2], *output[1:])


def _backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    x, y, *gradients = ctx.saved_tensors
    refusal = "sinkhorn_divergence can't be differentiated twice"
    x_grad, y_grad = (
        grad.view(-1, 1, 1) * without_derivative(refusal, gradient, x, y)
        if needed and grad is not None
        else None
        for gradient, needed in zip(gradients, ctx.needs_input_grad[:2], strict=True)
    )
    return x_grad, y_grad, None, None, None, None


_solve = define(
    "sinkhorn_divergence(Tensor x, Tensor y, Tensor? x_lengths, Tensor? y_lengths, float blur, "
    "float scaling) -> (Tensor divergence, Tensor x_gradient, Tensor y_gradient)",
    library="sinkhorn",
    reference=reference.sinkhorn_divergence,
    fake=_fake,
    backward=_backward,
    setup_context=_save,
    per_cloud=True,
)
