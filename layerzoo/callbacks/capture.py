"""A loss and its backward pass as one CUDA graph: one launch in place of hundreds."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

_WARM_UP_STEPS = 2

LossFunction = Callable[..., tuple[Tensor, ...]]


class GraphedLoss:
    """Replays `function(*inputs)`, which returns a scalar loss and any further results.

    The loss that comes back is differentiable in the parameters of `module`, so optimizers,
    clipping, accumulation and DDP work as they do without a graph. Call `backward` before the next
    replay. Inputs that differ in shape from `example` run without the graph.

    Create it under the autocast state to train with (and `cache_enabled=False`). Parameters and
    buffers must stay at their addresses afterwards.
    """

    def __init__(self, function: LossFunction, module: nn.Module, *example: Tensor | None) -> None:
        self._function = function
        self._inputs = [None if value is None else value.clone() for value in example]
        caller = _Caller(function, module)
        named = {name: p for name, p in caller.named_parameters() if p.requires_grad}
        parameters = list(named.values())
        # New leaves on the same memory. DDP ties the parameters' own to a stream outside the graph.
        leaves: dict[str, Tensor] = {name: nn.Parameter(p.detach()) for name, p in named.items()}

        def run() -> tuple[list[Tensor], tuple[Tensor | None, ...]]:
            results = torch.func.functional_call(caller, leaves, tuple(self._inputs))
            with torch.autocast("cuda", enabled=False):
                gradients = torch.autograd.grad(results[0], [*leaves.values()], allow_unused=True)
            return [result.detach() for result in results], gradients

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
            self._results, gradients = run()
            used = [(p, g) for p, g in zip(parameters, gradients, strict=True) if g is not None]
            self._parameters = [p for p, _ in used]
            # Laid out as their parameters are, they take the multi-tensor kernels.
            self._gradients = [
                g if g.stride() == p.stride() else torch.empty_like(p).copy_(g) for p, g in used
            ]
            self._finish_gradients()
        torch._C._cuda_clearCublasWorkspaces()

    def __call__(self, *inputs: Tensor | None) -> tuple[Tensor, ...]:
        pairs = list(zip(self._inputs, inputs, strict=True))
        if any(_layout(static) != _layout(value) for static, value in pairs):
            return self._function(*inputs)
        for static, value in pairs:
            if static is not None and value is not None:
                static.copy_(value)
        self._graph.replay()
        return self._replayed_loss(), *(result.clone() for result in self._results[1:])

    def _finish_gradients(self) -> None:
        """The last part of the graph."""

    def _replayed_loss(self) -> Tensor:
        return _KnownGradients.apply(self._results[0], self._gradients, *self._parameters)


class GraphedGradients(GraphedLoss):
    """For steps of one batch on one rank, where autograd would only pass the gradients on.

    That trip and clipping take the host longer than the GPU needs for a small network's step. So
    the graph also runs `clip(parameters)`, a replay's loss requires no grad, and `hand_over` takes
    the place of its `backward`.
    """

    def __init__(
        self,
        function: LossFunction,
        module: nn.Module,
        *example: Tensor | None,
        clip: Callable[[list[nn.Parameter]], None] | None = None,
    ) -> None:
        self._clip = clip
        super().__init__(function, module, *example)

    def hand_over(self) -> None:
        for parameter, gradient in zip(self._parameters, self._gradients, strict=True):
            parameter.grad = gradient

    def _finish_gradients(self) -> None:
        # Autograd may give two parameters one tensor, which must not be scaled twice.
        seen = set()
        for place, gradient in enumerate(self._gradients):
            if (storage := gradient.untyped_storage().data_ptr()) in seen:
                self._gradients[place] = gradient.clone()
            seen.add(storage)
        if self._clip:
            self.hand_over()
            self._clip(self._parameters)
            for parameter in self._parameters:
                parameter.grad = None

    def _replayed_loss(self) -> Tensor:
        return self._results[0].clone()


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
