"""What the layers share that shape autograd's graph by hand, to spare the host or memory."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerzoo.nn._fusing import BATCH_NORMS, is_stock, kernel_activation
from layerzoo.nn._statistics import kernel_running
from layerzoo.nn.batch_norm_act import BatchNormAct
from layerzoo.ops._checks import wide_type
from layerzoo.ops._transforms import is_transformed


def is_eager() -> bool:
    return not (torch.compiler.is_compiling() or is_transformed() or torch._C._is_tracing())


def direct_apply(function: Any) -> Callable[..., Tensor]:
    """`function.apply`, less its care for transforms."""
    return super(torch.autograd.Function, function).apply


def needs_composed_gradient(grad: Tensor) -> bool:
    """Whether this backward pass is itself recorded or transformed, so bare kernels won't do."""
    return (
        torch.is_grad_enabled()
        or is_transformed()
        or torch._C._functorch.is_legacy_batchedtensor(grad)
    )


def composed_gradients(
    formula: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor
) -> list[Tensor | None]:
    """Runs a node again as `formula`, of ops that have derivatives."""
    is_recorded = torch.is_grad_enabled()
    with torch.enable_grad():
        # As views, so that a weight that also made the input gets only this node's share.
        leaves = [tensor.view_as(tensor) for tensor in inputs]
        result = formula(*leaves)
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    found = iter(torch.autograd.grad(result, wanted, grad, create_graph=is_recorded))
    return [next(found) if leaf.requires_grad else None for leaf in leaves]


class Norm(NamedTuple):
    """A `BatchNormAct` as its kernels take it."""

    affine: tuple[Tensor, Tensor]
    running: tuple[Any, Any, Any, float]  # the mean, variance, number of batches and momentum
    settings: tuple[float, float, bool]  # eps, the slope below 0, and whether it is GELU
    training: bool


def norm_of(outer: Any, dtype: torch.dtype) -> Norm | None:
    """None unless kernels can stand in for all of `outer`, on rows of `dtype`."""
    if not is_stock(outer, BatchNormAct):
        return None
    norm, activation = outer._modules["norm"], kernel_activation(outer._modules["activation"])
    if activation is None or not is_stock(norm, *BATCH_NORMS):
        return None
    gain, shift = norm._parameters.get("weight"), norm._parameters.get("bias")
    buffers, wide = norm._buffers, wide_type(dtype)
    mean = buffers["running_mean"]
    if mean is None or gain is None or shift is None or gain.dtype != wide:
        return None
    if norm.training:
        running = kernel_running(norm, wide)
    else:
        running = mean, buffers["running_var"], buffers["num_batches_tracked"], 0.0
    return running and Norm((gain, shift), running, (norm.eps, *activation), norm.training)
