"""Runs a whole layer as one native call each way; csrc/eager_layers holds those.

On small clouds the host spends longer on an op than the GPU does, so eager mode takes this
shortcut. It computes what the layer's `compose` does with differentiable ops, and `compose` runs
wherever the shortcut can't: under a compiler or a transform, across ranks, or for a second
derivative.
"""

import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerzoo import native
from layerzoo.nn._nodes import direct_apply, is_eager, needs_composed_gradient
from layerzoo.nn._statistics import process_group
from layerzoo.nn._units import Unit, weight_and_bias
from layerzoo.ops._checks import wide_type

_LIBRARY = torch.library.Library("layerzoo_eager", "DEF")
_PLAIN_TYPES = (torch.nn.Parameter, Tensor)


def declare(schema: str) -> Callable[..., Any]:
    """An op with native kernels alone, for a node that has asked `is_available`."""
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    return getattr(torch.ops.layerzoo_eager, name).default._op


_LAYER = (
    "int kind, Tensor[] inputs, Tensor[] parameters, Tensor(a!)[] buffers, float[] settings, "
    "float[] options, ScalarType type"
)
_forward = declare(f"forward({_LAYER}, ScalarType result_type, bool keeps_tape) -> Tensor[]")
_backward = declare(
    f"backward({_LAYER}, Tensor[] tape, Tensor grad, bool needs_input, bool needs_weights) "
    "-> Tensor[]"
)


class Job(NamedTuple):
    """One call of a layer. The shortcut differentiates the first input, the units and `extra`."""

    inputs: Sequence[Tensor]
    units: Sequence[Unit]
    dtype: torch.dtype  # to compute in
    result_dtype: torch.dtype
    options: Sequence[float] = ()
    extra: Sequence[Tensor] = ()
    masks: Sequence[Tensor] | None = None  # of its dropouts, when it is run again


class Layer(NamedTuple):
    kind: int  # as in csrc/eager_layers/bind.cpp
    compose: Callable[[Job], Tensor]


def run(layer: Layer, job: Job, rows: torch.Size) -> Tensor:
    """`rows` is the shape of what the norms see, less the channels."""
    if not is_available(job.inputs[0]) or (described := _describe(job, rows.numel())) is None:
        return layer.compose(job)
    parameters, buffers, settings = described
    if torch.is_grad_enabled() and torch._C._any_requires_grad(job.inputs[0], *parameters):
        return _apply((layer, job, buffers, settings), job.inputs[0], *parameters)
    arguments = parameters, buffers, settings, job.options, job.dtype, job.result_dtype
    return _forward(layer.kind, job.inputs, *arguments, False)[0]


def is_available(tensor: Tensor, library: str = "eager_layers") -> bool:
    """Whether anything at all may take the shortcut here: nothing is watching the ops."""
    return (
        is_eager()
        and type(tensor) in _PLAIN_TYPES
        and not torch._C._len_torch_dispatch_stack()
        and _is_built(library, tensor.device)
    )


def takes_points(points: Tensor, dtype: torch.dtype) -> bool:
    """The shortcut gives coordinates no gradient, and doesn't cast them."""
    is_constant = not (points.requires_grad and torch.is_grad_enabled())
    return is_constant and points.dtype == wide_type(dtype)


@functools.cache
def _is_built(library: str, device: torch.device) -> bool:
    return native.load(library, device)


def _describe(job: Job, rows: int) -> tuple[list[Tensor], list[Tensor], list[float]] | None:
    """The units as `Pass::read_units` takes them, or None if it can't."""
    if rows == 0:
        return None
    parameters: list[Tensor] = []
    buffers: list[Tensor] = []
    settings: list[float] = []
    wide = wide_type(job.dtype)
    for weight, bias, norm, slope, dropout in job.units:
        if type(weight) not in _PLAIN_TYPES:
            return None
        parameters += (weight,) if bias is None else (weight, bias)
        if norm is None:
            settings += (bias is not None, 0, 0, 0, 0, slope, dropout)
            continue
        (scale, shift), running = weight_and_bias(norm), norm._buffers
        mean, momentum = running["running_mean"], norm.momentum
        if scale is None or shift is None or mean is None or momentum is None:
            return None
        if scale.dtype != wide or mean.dtype != wide or not norm.track_running_stats:
            return None
        if norm.training and (rows == 1 or process_group(norm)):
            return None
        parameters += (scale, shift)
        buffers += (mean, running["running_var"], running["num_batches_tracked"])
        settings += (bias is not None, 1, norm.training, norm.eps, momentum, slope, dropout)
    parameters += job.extra
    return parameters, buffers, settings


class _WholeLayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, _: Tensor, *parameters: Tensor) -> Tensor:
        layer, job, buffers, settings = call
        described = buffers, settings, job.options, job.dtype
        result, *tape = _forward(
            layer.kind, job.inputs, parameters, *described, job.result_dtype, True
        )
        ctx.save_for_backward(*job.inputs, *parameters, *tape)
        ctx.call = layer, described, len(job.inputs), len(job.inputs) + len(parameters)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        layer, described, first, last = ctx.call
        saved, needs = ctx.saved_tensors, ctx.needs_input_grad
        tensors = saved[:first], saved[first:last]
        if needs_composed_gradient(grad):
            return None, *_composed_gradients(layer, *tensors, described, saved[last:], grad)
        needs_weights = any(needs[2:])
        found = _backward(
            layer.kind, *tensors, *described, saved[last:], grad, needs[1], needs_weights
        )
        if not needs_weights:
            found += [None] * (last - first)
        return (None, *found) if needs[1] else (None, None, *found)


_apply = direct_apply(_WholeLayer)


def _composed_gradients(
    layer: Layer,
    inputs: Sequence[Tensor],
    parameters: Sequence[Tensor],
    described: tuple[Any, ...],
    tape: Sequence[Tensor],
    grad: Tensor,
) -> list[Tensor | None]:
    """Runs the layer again from what it saved, since its modules may have changed meanwhile."""
    buffers, settings, options, dtype = described
    is_recorded = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(grad.device.type, enabled=False):
        # As views, so that a weight that also made the input gets only this layer's share.
        leaves = [tensor.view_as(tensor) for tensor in (inputs[0], *parameters)]
        units, extra = _restored_units(leaves[1:], buffers, settings)
        masks = [tensor for tensor in tape if tensor.dtype == torch.bool]
        job = Job((leaves[0], *inputs[1:]), units, dtype, grad.dtype, options, extra, masks)
        result = layer.compose(job)
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    found = iter(
        torch.autograd.grad(result, wanted, grad, create_graph=is_recorded, allow_unused=True)
    )
    return [next(found) if leaf.requires_grad else None for leaf in leaves]


def _restored_units(
    parameters: Sequence[Tensor], buffers: Sequence[Tensor], settings: Sequence[float]
) -> tuple[list[Unit], list[Tensor]]:
    """Undoes `_describe`, with norms that no longer move their running statistics."""
    tensors, running, units = iter(parameters), iter(buffers), []
    for start in range(0, len(settings), 7):
        has_bias, has_norm, of_batch, eps, _, slope, dropout = settings[start : start + 7]
        weight, bias, norm = next(tensors), next(tensors) if has_bias else None, None
        if has_norm:
            mean, variance, _ = next(running), next(running), next(running)
            norm = SimpleNamespace(
                weight=next(tensors),
                bias=next(tensors),
                _buffers={"running_mean": mean, "running_var": variance},
                eps=eps,
                training=bool(of_batch),
                track_running_stats=False,
            )
        units.append(Unit(weight, bias, norm, slope, dropout))
    return units, list(tensors)
