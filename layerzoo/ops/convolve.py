"""The neighbour fill and the convolution that follows it, with the filled tensor never built."""

from typing import Any

import torch
from torch import Tensor

from layerzoo.ops._checks import check_floats, check_indices, check_same_device, wide_type
from layerzoo.ops._registry import define
from layerzoo.ops.neighbor_table import (
    NeighborTable,
    Prepared,
    flatten_table,
    list_pairs,
    turn_table,
)
from layerzoo.reference import convolve as reference


def convolve_neighbors(
    features: Tensor,
    index: Tensor | NeighborTable,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    transposed: bool = False,
) -> Tensor:
    """`out[i] = bias + sum over k of features[index[i, k]] @ weight[k]`, skipping empty slots.

    Over `voxel_neighbors` this is a sparse convolution. Like a matrix product, it runs in
    autocast's dtype, and float32 follows `torch.set_float32_matmul_precision`.

    Args:
        features: (P, C), or (B, N, C).
        index: (Q, K), or (B, M, K). A `NeighborTable` saves preparing it again for each call.
        weight: (K, C, C').
        bias: (C',).
        transposed: sends each of Q rows of features back along a `NeighborTable`, so that
            `out[index[i, k]] += features[i] @ weight[k]`, with P rows.

    Returns:
        (Q, C'), or (B, M, C').
    """
    if isinstance(index, NeighborTable):
        return _over_table(features, index, weight, bias, transposed)
    if transposed:
        raise TypeError("transposed=True needs a NeighborTable, which knows the number of results")
    check_floats("features", features)
    if features.dim() != 3:
        check_floats("features", features, "P", "C")
        return _over_table(features, NeighborTable(index, features.shape[0]), weight, bias, False)
    clouds, points, channels = features.shape
    check_indices("index", index, clouds, "M", "K")
    table = NeighborTable._of(flatten_table(index, points), clouds * points)
    out = _over_table(features.reshape(clouds * points, channels), table, weight, bias, False)
    return out.view(clouds, index.shape[1], out.shape[1])


def _over_table(
    features: Tensor, table: NeighborTable, weight: Tensor, bias: Tensor | None, transposed: bool
) -> Tensor:
    features = _checked(features, table, weight, bias, transposed)
    is_recorded = torch.is_grad_enabled()
    goes_back = is_recorded and features.requires_grad
    prepared = table._prepare(
        goes_back or not transposed, goes_back or transposed, is_recorded and weight.requires_grad
    )
    return _convolve(features, weight, bias, *prepared, transposed, allows_tf32(features))


def convolve_and_normalize(
    features: Tensor,
    table: NeighborTable,
    weight: Tensor,
    bias: Tensor | None,
    transposed: bool,
    norm: torch.nn.BatchNorm1d,
    residual: Tensor | None,
    negative_slope: float,
) -> Tensor:
    """With BatchNorm's running statistics, a residual and a leaky ReLU in one kernel. No gradient.

    A residual has the dtype that the convolution runs in.
    """
    features = _checked(features, table, weight, bias, transposed)
    prepared = table._prepare(not transposed, transposed, False)
    route: tuple[Tensor | None, ...] = prepared.rows, None, prepared.order
    if transposed and prepared.mirrored:
        weight = weight.flip(0)
    elif transposed:
        route = prepared.reverse, prepared.links, prepared.reverse_order
    running = norm._buffers
    statistics = running["running_mean"], running["running_var"], norm.weight, norm.bias, norm.eps
    return _convolve_and_normalize(
        features,
        weight,
        bias,
        *route,
        *statistics,
        residual,
        negative_slope,
        allows_tf32(features),
    )


def product_type(features: Tensor, weight: Tensor) -> torch.dtype:
    dtype = features.dtype
    if weight.dtype != dtype:
        dtype = torch.promote_types(dtype, weight.dtype)
    kind = "cuda" if features.is_cuda else "cpu"
    if dtype != torch.float64 and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return dtype


def _checked(
    features: Tensor, table: NeighborTable, weight: Tensor, bias: Tensor | None, transposed: bool
) -> Tensor:
    """The features in the type of the product. The kernels convert the weights as they go."""
    rows = table._rows
    check_floats("features", features, rows.shape[0] if transposed else table.sources, "C")
    check_floats("weight", weight, rows.shape[1], features.shape[1], "C'")
    if bias is not None:
        check_floats("bias", bias, weight.shape[2])
    check_same_device(features=features, index=rows, weight=weight, bias=bias)
    dtype = product_type(features, weight)
    return features if features.dtype == dtype else features.to(dtype)


def allows_tf32(features: Tensor) -> bool:
    if features.dtype != torch.float32 or not features.is_cuda:
        return False
    if torch.compiler.is_compiling():
        from layerzoo.ops._traced_precision import matmul_precision

        return bool(matmul_precision() == "tf32")
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def _send(
    features: Tensor, weight: Tensor, table: Prepared, rows: int, transposed: bool, tf32: bool
) -> Tensor:
    """A convolution to `rows` rows inside a backward pass, which builds what nobody foresaw."""
    if transposed and table.reverse is None and not table.mirrored:
        reverse, links, order = turn_table(table.rows, rows, True)
        table = table._replace(reverse=reverse, links=links, reverse_order=order)
    return _convolve(features, weight, None, *table, transposed, tf32)


def _fake(features: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    table, transposed = Prepared(*rest[:-2]), rest[-2]
    rows = table.reverse if transposed and not table.mirrored else table.rows
    assert rows is not None
    return features.new_empty(rows.shape[0], weight.shape[2])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    features, weight, bias, *table, ctx.mirrored, ctx.transposed, ctx.tf32 = inputs
    ctx.save_for_backward(features if ctx.needs_input_grad[1] else None, weight, *table)
    ctx.rows, ctx.bias_type = features.shape[0], None if bias is None else bias.dtype


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    features, weight, *parts = ctx.saved_tensors
    table = Prepared(*parts, ctx.mirrored)  # type: ignore[call-arg]
    grad = grad.contiguous()
    grad_features = grad_weight = grad_bias = None
    if ctx.needs_input_grad[0]:
        grad_features = _send(grad, weight.mT, table, ctx.rows, not ctx.transposed, ctx.tf32)
    if ctx.needs_input_grad[1]:
        if table.pairs is None and grad.is_cuda:
            table = table._replace(pairs=list_pairs(table.rows))
        is_wide = weight.dtype != features.dtype
        grad_weight = _correlate(features, grad, *table, ctx.transposed, ctx.tf32, is_wide)
    if ctx.needs_input_grad[2]:
        grad_bias = grad.sum(0, dtype=torch.promote_types(grad.dtype, ctx.bias_type))
    return grad_features, grad_weight, grad_bias, *[None] * 9


_TABLE = (
    "Tensor index, Tensor? order, Tensor? reverse, Tensor? links, Tensor? reverse_order, "
    "Tensor? pairs, bool mirrored"
)

_convolve = define(
    f"convolve_neighbors(Tensor features, Tensor weight, Tensor? bias, {_TABLE}, bool transposed, "
    "bool tf32) -> Tensor",
    library="convolve_neighbors",
    reference=reference.convolve_neighbors,
    fake=_fake,
    backward=_backward,
    setup_context=_save,
)


def _fake_correlation(features: Tensor, grads: Tensor, index: Tensor, *rest: Any) -> Tensor:
    dtype = wide_type(features.dtype) if rest[-1] else features.dtype
    return features.new_empty(index.shape[1], features.shape[1], grads.shape[1], dtype=dtype)


def _save_correlation(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.mirrored, ctx.transposed, ctx.tf32, _ = inputs
    ctx.save_for_backward(*tensors)


def _correlation_backward(ctx: Any, weight: Tensor) -> tuple[Tensor | None, ...]:
    features, grads, *parts = ctx.saved_tensors
    table = Prepared(*parts, ctx.mirrored)  # type: ignore[call-arg]
    return (
        _send(grads, weight.mT, table, features.shape[0], not ctx.transposed, ctx.tf32),
        _send(features, weight, table, grads.shape[0], ctx.transposed, ctx.tf32),
        *[None] * 10,
    )


# The weight's gradient.
_correlate = define(
    f"correlate_neighbors(Tensor features, Tensor grads, {_TABLE}, bool transposed, bool tf32, "
    "bool is_wide) -> Tensor",
    library="convolve_neighbors",
    reference=reference.correlate_neighbors,
    fake=_fake_correlation,
    backward=_correlation_backward,
    setup_context=_save_correlation,
)

_convolve_and_normalize = define(
    "convolve_and_normalize(Tensor features, Tensor weight, Tensor? bias, Tensor index, "
    "Tensor? links, Tensor? order, Tensor mean, Tensor variance, Tensor? gain, Tensor? offset, "
    "float epsilon, Tensor? residual, float negative_slope, bool tf32) -> Tensor",
    library="convolve_neighbors",
    reference=reference.convolve_and_normalize,
    fake=lambda features, weight, bias, index, *_: features.new_empty(
        index.shape[0], weight.shape[2]
    ),
)

convolve_back_and_add = define(
    "convolve_back_and_add(Tensor grads, Tensor weight, Tensor index, Tensor? order, "
    "Tensor addend, bool tf32) -> Tensor",
    library="convolve_neighbors",
    reference=reference.convolve_back_and_add,
    fake=lambda grads, weight, index, order, addend, tf32: addend.new_empty(addend.shape),
)
