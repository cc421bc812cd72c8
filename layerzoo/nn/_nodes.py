"""What the layers share that shape autograd's graph by hand, to spare the host or memory."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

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


def made_again(tensor: Tensor, make: Callable[[], Tensor]) -> AbstractContextManager[Any]:
    """Ops within it don't keep `tensor`: their backward pass calls `make`, under today's autocast.

    Hooks on saved tensors don't nest, so a caller's own, such as checkpointing's, take precedence.
    """
    if not is_eager() or not torch.is_grad_enabled() or _has_saving_hooks():
        return nullcontext()
    kind = tensor.device.type
    dtype, enabled = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
    identity = id(tensor)  # The hooks live as long as the graph, and must not hold the tensor.

    def pack(saved: Tensor) -> tuple[Tensor, int] | None:
        return None if id(saved) == identity else (saved.detach(), saved._version)

    def unpack(packed: tuple[Tensor, int] | None) -> Tensor:
        if packed is None:
            with torch.no_grad(), torch.autocast(kind, dtype, enabled):
                return make()
        if packed[0]._version != packed[1]:  # which torch checks only without hooks
            raise RuntimeError(
                "a tensor that the gradient needs has been modified by an inplace operation"
            )
        return packed[0]

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


def _has_saving_hooks() -> bool:
    hooks: Any = torch._C._autograd
    return (
        not hooks._saved_tensors_hooks_is_enabled()
        or hooks._top_saved_tensors_default_hooks(True) is not None
    )
