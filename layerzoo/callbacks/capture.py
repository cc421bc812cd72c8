"""A loss and its backward pass as one CUDA graph: one launch in place of hundreds."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from lightning.fabric.utilities.apply_func import apply_to_collection
from torch import Tensor, nn

_WARM_UP_STEPS = 2

LossFunction = Callable[..., tuple[Any, ...]]


class GraphedLoss:
    """Replays `function(*inputs)`, which returns a scalar loss and any further results.

    Create it under the autocast state to train with (and `cache_enabled=False`). Parameters and
    buffers must stay at their addresses afterwards. Inputs that differ in shape from `example` run
    without the graph. A loss and its gradients last until the next replay.

    Args:
        differentiable: whether the loss is, in the parameters of `module`, as accumulation and DDP
            need. Otherwise `hand_over` takes the place of its `backward`: the trip through
            autograd takes the host longer than the GPU needs for a small network's step.
        clip: takes the parameters, as the graph's last part, unless the loss is differentiable.
    """

    def __init__(
        self,
        function: LossFunction,
        module: nn.Module,
        *example: Tensor | None,
        differentiable: bool = True,
        clip: Callable[[list[nn.Parameter]], None] | None = None,
    ) -> None:
        self._function, self._differentiable = function, differentiable
        self._inputs = [None if value is None else value.clone() for value in example]
        caller = _Caller(function, module)
        named = {name: p for name, p in caller.named_parameters() if p.requires_grad}
        # New leaves on the same memory. DDP ties the parameters' own to a stream outside the graph.
        leaves: dict[str, Tensor] = {name: nn.Parameter(p.detach()) for name, p in named.items()}

        def run() -> tuple[Any, tuple[Tensor | None, ...]]:
            results = torch.func.functional_call(caller, leaves, tuple(self._inputs))
            with torch.autocast("cuda", enabled=False):
                gradients = torch.autograd.grad(results[0], [*leaves.values()], allow_unused=True)
            return apply_to_collection(results, Tensor, Tensor.detach), gradients

        # The warm-up builds kernels and workspaces. It must leave buffers and generators alone.
        buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream), torch.random.fork_rng([stream.device]):
            for _ in range(_WARM_UP_STEPS):
                run()
        torch.cuda.current_stream().wait_stream(stream)
        for buffer, before in buffers:
            buffer.copy_(before)

        # cuBLAS must take its workspace from the graph's own memory. One from the warm-up would
        # be freed under the graph by whoever clears the workspaces next, as Lightning does.
        torch._C._cuda_clearCublasWorkspaces()
        self._graph = torch.cuda.CUDAGraph()
        # Other threads, such as a loader's that pins memory, may use CUDA meanwhile.
        capture = torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local")
        with torch.cuda.stream(stream), capture:
            (self._loss, *self._results), gradients = run()
            pairs = zip(named.values(), gradients, strict=True)
            self._gradients = _laid_out(pairs, may_share=differentiable)
            if clip and not differentiable:
                self.hand_over()
                clip(list(self._gradients))
                module.zero_grad()
        torch._C._cuda_clearCublasWorkspaces()

    def __call__(self, *inputs: Tensor | None) -> tuple[Any, ...]:
        pairs = list(zip(self._inputs, inputs, strict=True))
        if any(_layout(static) != _layout(value) for static, value in pairs):
            return self._function(*inputs)
        for static, value in pairs:
            if static is not None and value is not None:
                static.copy_(value)
        self._graph.replay()
        loss = self._loss
        if self._differentiable:
            loss = _KnownGradients.apply(loss, [*self._gradients.values()], *self._gradients)
        return loss, *(apply_to_collection(part, Tensor, Tensor.clone) for part in self._results)

    def hand_over(self) -> None:
        for parameter, gradient in self._gradients.items():
            parameter.grad = gradient


def _laid_out(pairs: Iterable[tuple[Tensor, Any]], may_share: bool) -> dict[Any, Tensor]:
    """Each parameter's gradient in its own layout, which the multi-tensor kernels need.

    Autograd may give two parameters one tensor, which clipping would scale twice.
    """
    gradients, seen = {}, set()
    for parameter, gradient in pairs:
        if gradient is not None:
            storage = gradient.untyped_storage().data_ptr()
            fits = gradient.stride() == parameter.stride() and (may_share or storage not in seen)
            gradients[parameter] = gradient if fits else torch.empty_like(parameter).copy_(gradient)
            seen.add(storage)
    return gradients


def _layout(tensor: Tensor | None) -> Any:
    return None if tensor is None else (tensor.shape, tensor.dtype)


class _Caller(nn.Module):
    def __init__(self, function: LossFunction, module: nn.Module) -> None:
        super().__init__()
        self.module, self.forward = module, function


class _KnownGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor], *parameters: Tensor) -> Tensor:
        ctx.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *torch._foreach_mul(ctx.gradients, upstream)
