"""The private ops under the fused BatchNorm layers; csrc/fused_layers defines them.

Each of three kinds of input (rows, pooled groups, edges) has the same four steps: `moments`,
`apply`, and for the gradient `sums` and `backward`. They are separate ops because ranks that share
a BatchNorm exchange numbers between them. `apply` carries the whole gradient, including the part
that flows through the batch's moments. Where that gradient is differentiated in turn, the same
steps run as torch ops, on moments that are measured anew so that they have derivatives.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from layerzoo.ops._batch_norm_act import refuse_shared_twice, sum_over_ranks
from layerzoo.ops._checks import wide_type
from layerzoo.ops._registry import define
from layerzoo.ops.scatter import scatter_neighbors
from layerzoo.reference import batch_norm as reference

_NORM = "Tensor moments, Tensor weight, Tensor bias, float eps, float slope"
_ROWS = "Tensor x, Tensor? index, Tensor? offsets, Tensor? offset_weight"
_GROUPS = "Tensor x, Tensor? projection, Tensor best, Tensor slot"
_EDGES = "Tensor uv, Tensor index, Tensor best, Tensor slot, Tensor mean, Tensor degree"


def _step(name: str, signature: str, fake: Callable[..., Any], **autograd: Any) -> Any:
    run = getattr(reference, name)
    return define(
        f"_norm_{name}{signature}", library="fused_layers", reference=run, fake=fake, **autograd
    )


def _gradient_step(name: str, signature: str, fake: Callable[..., Any]) -> Any:
    return _step(name, signature, fake, backward=refuse_shared_twice)


def _per_channel(x: Tensor, rows: int) -> Tensor:
    return x.new_empty(rows, x.shape[-1], dtype=wide_type(x.dtype))


def _fake_sums(grad: Tensor, *_: Any) -> Tensor:
    return _per_channel(grad, 2)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    *tensors, ctx.eps, ctx.slope, ctx.process_group = inputs
    ctx.save_for_backward(*tensors)


def _saved(ctx: Any) -> tuple[list[Any], tuple[Any, ...]]:
    """The inputs of an `apply` step: those of its kind, and those of the norm."""
    *inputs, moments, weight, bias = ctx.saved_tensors
    return inputs, (moments, weight, bias, ctx.eps, ctx.slope)


def _batch_sums(ctx: Any, moments: Tensor, sums: Tensor) -> Tensor | None:
    """The sums over every row that shaped the moments; None if they are running statistics."""
    if moments.shape[0] == 2:
        return None
    return sum_over_ranks(sums, ctx.process_group) if ctx.process_group else sums


def _will_be_differentiated(ctx: Any) -> bool:
    return torch.is_grad_enabled() and not ctx.process_group


def _remeasured(norm: tuple[Any, ...], measure: Callable[[], Tensor]) -> tuple[Any, ...]:
    return norm if norm[0].shape[0] == 2 else (measure(), *norm[1:])


def _norm_gradients(sums: Tensor) -> tuple[Tensor | None, ...]:
    return None, sums[1], sums[0], None, None, None


# Rows


def _fake_rows(x: Tensor, index: Tensor | None, offsets: Tensor | None, *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], (x if offsets is None else offsets).shape[1], x.shape[2])


def _fake_rows_backward(
    grad: Tensor, sums: Any, keep_rows: bool, x: Tensor, index: Any, offsets: Any, *_: Any
) -> tuple[Tensor, Tensor]:
    rows = grad.new_empty(grad.shape[0], grad.shape[1] if keep_rows else 0, grad.shape[2])
    return rows, _per_channel(x, 0 if offsets is None else 3)


def _rows_gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    inputs, norm = _saved(ctx)
    x, index, offsets, offset_weight = inputs
    needs_x, needs_offsets = ctx.needs_input_grad[0], ctx.needs_input_grad[2]
    grad = grad.contiguous()
    sum_up, backward = _rows_sums, _rows_backward
    if _will_be_differentiated(ctx):
        sum_up, backward = reference.rows_sums, reference.rows_backward
        norm = _remeasured(norm, lambda: reference.rows_moments(*inputs))
    sums = sum_up(grad, *inputs, *norm)
    grad_rows, grad_weight = backward(
        grad, _batch_sums(ctx, norm[0], sums), needs_x or needs_offsets, *inputs, *norm
    )
    grad_x = grad_offsets = None
    if needs_x and index is not None:
        grad_x = scatter_neighbors(grad_rows, index.unsqueeze(2), x.shape[1])
    elif needs_x:
        grad_x = grad_rows
    if needs_offsets:
        grad_offsets = grad_rows.to(offsets.dtype) @ offset_weight
    grad_weight = None if offsets is None else grad_weight.t()
    return grad_x, None, grad_offsets, grad_weight, *_norm_gradients(sums)


rows_moments = _step("rows_moments", f"({_ROWS}) -> Tensor", lambda x, *_: _per_channel(x, 4))
rows_apply = _step(
    "rows_apply",
    f"({_ROWS}, {_NORM}, str process_group) -> Tensor",
    _fake_rows,
    backward=_rows_gradient,
    setup_context=_save,
)
_rows_sums = _gradient_step("rows_sums", f"(Tensor grad, {_ROWS}, {_NORM}) -> Tensor", _fake_sums)
_rows_backward = _gradient_step(
    "rows_backward",
    f"(Tensor grad, Tensor? sums, bool keep_rows, {_ROWS}, {_NORM}) -> (Tensor, Tensor)",
    _fake_rows_backward,
)


# Pooled groups


def _fake_pool_moments(x: Tensor, projection: Any, weight: Tensor) -> tuple[Tensor, ...]:
    pieces = (x.shape[1] + reference.PIECE - 1) // reference.PIECE
    best = x.new_empty(x.shape[0], pieces, weight.shape[0])
    return _per_channel(best, 4), best, torch.empty_like(best, dtype=torch.int16)


def _fake_pool_apply(
    x: Tensor, projection: Any, best: Tensor, slot: Tensor, with_mean: bool, *_: Any
) -> tuple[Tensor, Tensor]:
    groups, pieces, channels = best.shape
    mean = x.new_empty(groups, pieces if with_mean else 0, channels, dtype=wide_type(x.dtype))
    return best.new_empty(best.shape), mean


def _save_pool(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.with_mean = inputs[4]
    _save(ctx, inputs[:4] + inputs[5:], output)


def _pool_gradient(ctx: Any, grad_max: Tensor, grad_mean: Tensor) -> tuple[Tensor | None, ...]:
    inputs, norm = _saved(ctx)
    x, projection, _, _ = inputs
    grads = grad_max.contiguous(), grad_mean.contiguous() if ctx.with_mean else None
    sum_up, backward = _pool_sums, _pool_backward
    if _will_be_differentiated(ctx):
        sum_up, backward = reference.pool_sums, reference.pool_backward
        norm = _remeasured(norm, lambda: reference.pool_moments(x, projection, norm[1])[0])
    sums = sum_up(*grads, *inputs, *norm)
    grad_y = backward(*grads, _batch_sums(ctx, norm[0], sums), *inputs, *norm)
    grad_x, grad_projection = grad_y, None
    if projection is not None:
        if ctx.needs_input_grad[1]:
            grad_projection = grad_y.reshape(-1, grad_y.shape[2]).t() @ x.flatten(0, 1)
        grad_x = grad_y @ projection if ctx.needs_input_grad[0] else None
    return grad_x, grad_projection, None, None, None, *_norm_gradients(sums)


pool_moments = _step(
    "pool_moments",
    "(Tensor x, Tensor? projection, Tensor weight) -> (Tensor, Tensor, Tensor)",
    _fake_pool_moments,
)
pool_apply = _step(
    "pool_apply",
    f"({_GROUPS}, bool with_mean, {_NORM}, str process_group) -> (Tensor, Tensor)",
    _fake_pool_apply,
    backward=_pool_gradient,
    setup_context=_save_pool,
)
_pool_sums = _gradient_step(
    "pool_sums", f"(Tensor grad_max, Tensor? grad_mean, {_GROUPS}, {_NORM}) -> Tensor", _fake_sums
)
_pool_backward = _gradient_step(
    "pool_backward",
    f"(Tensor grad_max, Tensor? grad_mean, Tensor? sums, {_GROUPS}, {_NORM}) -> Tensor",
    lambda grad_max, grad_mean, sums, x, *_: x.new_empty(*x.shape[:2], grad_max.shape[2]),
)


# Edges


def _fake_edge_moments(uv: Tensor, index: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    best = uv.new_empty(*uv.shape[:2], weight.shape[0])
    slot = torch.empty_like(best, dtype=torch.int16)
    degree = uv.new_empty(uv.shape[:2], dtype=torch.int32)
    return _per_channel(best, 4), best, slot, torch.empty_like(best), degree


def _edge_gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    inputs, norm = _saved(ctx)
    uv, index, best, slot, _, degree = inputs
    grad = grad.contiguous()
    sum_up, backward = _edge_sums, _edge_backward
    if _will_be_differentiated(ctx):
        sum_up, backward = reference.edge_sums, reference.edge_backward
        norm = _remeasured(norm, lambda: reference.edge_moments(uv, index, norm[1])[0])
        best = inputs[2] = reference.winning_edges(uv, index, slot)
    sums = sum_up(grad, uv, best, degree, *norm)
    deterministic = torch.are_deterministic_algorithms_enabled()
    grad_uv = backward(grad, _batch_sums(ctx, norm[0], sums), *inputs, deterministic, *norm)
    return grad_uv, None, None, None, None, None, *_norm_gradients(sums)


edge_moments = _step(
    "edge_moments",
    "(Tensor uv, Tensor index, Tensor weight) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _fake_edge_moments,
)
edge_apply = _step(
    "edge_apply",
    f"({_EDGES}, {_NORM}, str process_group) -> Tensor",
    lambda uv, index, best, *_: best.new_empty(best.shape),
    backward=_edge_gradient,
    setup_context=_save,
)
_edge_sums = _gradient_step(
    "edge_sums",
    f"(Tensor grad, Tensor uv, Tensor best, Tensor degree, {_NORM}) -> Tensor",
    _fake_sums,
)
_edge_backward = _gradient_step(
    "edge_backward",
    f"(Tensor grad, Tensor? sums, {_EDGES}, bool deterministic, {_NORM}) -> Tensor",
    lambda grad, sums, uv, *_: uv.new_empty(uv.shape),
)
