"""Functions of NumPy or CuPy arrays as differentiable PyTorch ops."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, overload

import torch
from torch import Tensor

from layerzoo.interop._arguments import Signature, call, holds_tensor
from layerzoo.interop._bridge import Bridge, NumpyBridge
from layerzoo.interop._cupy_bridge import CupyBridge

Gradient = TypeVar("Gradient", bound=Callable[..., Any])


class ArrayOp:
    """What `array_op` returns. Call it with tensors; give it a gradient with `.gradient`."""

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        dtype: torch.dtype | None = None,
        contiguous: bool = True,
    ) -> None:
        if not callable(function):
            raise TypeError(
                f"array_op takes a function, got {function!r}; "
                "options go by keyword, as in @array_op(dtype=torch.float32)"
            )
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise TypeError(f"dtype must be a floating torch dtype or None, got {dtype!r}")
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._dtype = dtype
        self._contiguous = contiguous
        self._gradient: Callable[..., Any] | None = None
        self._signature = Signature(function)
        self._name = self._signature.function_name
        # A class per op, so that grad_fn, profiles and anomaly reports carry the function's name.
        self._node: Any = type(self._name, (_ArrayFunction,), {})

    def gradient(self, function: Gradient) -> Gradient:
        """Registers `function(grad, output, *inputs)`, which returns the inputs' gradients.

        It gets tensors, after any cast, and returns one gradient or None per input, in order;
        trailing inputs that need none may be left out. With several outputs, `grad` and `output`
        are tuples, and an integer output's `grad` is None. Written with torch ops or other array
        ops, it can itself be differentiated.
        """
        self._gradient = function
        return function

    # The lazy form of torch.compiler.disable, which would import Dynamo along with this module.
    @torch._disable_dynamo
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        values, keywords = self._signature.flatten(args, kwargs)
        device = self._find_device(values, keywords)
        widened = device.type == "cpu" and self._computes_in_bfloat16(values)
        # Casts and copies stay outside the node, where autograd differentiates them to any order.
        inputs = [self._prepare(v) if isinstance(v, Tensor) else v for v in values]
        result = self._node.apply(self, _bridge(device), keywords, *inputs)
        if not widened:
            return result
        return tuple(map(_narrow, result)) if isinstance(result, tuple) else _narrow(result)

    def __reduce__(self) -> str:
        # By name, like a function: a model that holds an op can then be pickled and deep-copied.
        return getattr(self, "__qualname__", self._name)

    def __repr__(self) -> str:
        return f"<array_op {self._name}>"

    def _find_device(self, values: list[Any], keywords: tuple[str, ...]) -> torch.device:
        device = None
        for position, value in enumerate(values):
            if not isinstance(value, Tensor):
                if holds_tensor(value):
                    raise TypeError(
                        f"{self._name}: {self._signature.name(position, values, keywords)} holds "
                        "tensors, which autograd can't see there; pass each as its own argument"
                    )
            elif device is None:
                device = value.device
            elif value.device != device:
                raise ValueError(
                    f"{self._name}: {self._signature.name(position, values, keywords)} must be on "
                    f"{device} like the inputs before it, got {value.device}"
                )
        if device is None:
            raise TypeError(
                f"{self._name} takes tensors and got none; "
                f"to call it on arrays, use {self._name}.__wrapped__"
            )
        return device

    def _computes_in_bfloat16(self, values: list[Any]) -> bool:
        floats = {
            self._dtype or value.dtype
            for value in values
            if isinstance(value, Tensor) and value.is_floating_point()
        }
        return floats == {torch.bfloat16}

    def _prepare(self, tensor: Tensor) -> Tensor:
        if self._dtype and tensor.dtype != self._dtype and tensor.is_floating_point():
            tensor = tensor.to(self._dtype)
        if tensor.dtype == torch.bfloat16 and tensor.is_cpu:
            tensor = tensor.float()  # NumPy has no bfloat16.
        if tensor.is_conj() or tensor.is_neg():
            tensor = tensor.resolve_conj().resolve_neg()
        return tensor.contiguous() if self._contiguous else tensor

    def _backward(
        self, grad: Any, output: Any, values: list[Any], keywords: tuple[str, ...]
    ) -> list[Tensor | None]:
        if self._gradient is None:
            raise RuntimeError(
                f"{self._name} has no gradient function. Add one: @{self._name}.gradient above "
                "def _(grad, output, *inputs); or detach its inputs if it needs none"
            )
        returned = call(self._gradient, values, keywords, grad, output)
        if returned is None:
            raise TypeError(f"{self._name}: the gradient function must return the gradients")
        gradients = self._signature.check_gradients(returned, values, keywords)
        for position in range(len(gradients), len(values)):
            if isinstance(values[position], Tensor) and values[position].requires_grad:
                raise ValueError(
                    f"{self._name}: the gradient function returned nothing for "
                    f"{self._signature.name(position, values, keywords)}, which requires grad; "
                    "return a tuple with one gradient or None per input"
                )
        return [*gradients, *[None] * (len(values) - len(gradients))]


class _ArrayFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, op: ArrayOp, bridge: Bridge, keywords: tuple[str, ...], *values: Any
    ) -> Tensor | tuple[Tensor, ...]:
        result = bridge.run(op._function, values, keywords, op._name)
        if any(ctx.needs_input_grad):
            ctx.op, ctx.keywords, ctx.several = op, keywords, isinstance(result, tuple)
            ctx.constants = [None if isinstance(v, Tensor) else v for v in values]
            tensors = [v if isinstance(v, Tensor) else None for v in values]
            ctx.save_for_backward(*tensors, *(result if ctx.several else (result,)))
            ctx.set_materialize_grads(False)
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, count = ctx.saved_tensors, len(ctx.constants)
        values = [c if t is None else t for t, c in zip(saved, ctx.constants, strict=False)]
        outputs = saved[count:]
        grads = tuple(
            torch.zeros_like(output) if grad is None and output.requires_grad else grad
            for grad, output in zip(grads, outputs, strict=True)
        )
        grad, output = (grads, outputs) if ctx.several else (grads[0], outputs[0])
        return None, None, None, *ctx.op._backward(grad, output, values, ctx.keywords)


@functools.cache
def _bridge(device: torch.device) -> Bridge:
    if device.type == "cpu":
        return NumpyBridge()
    if device.type == "cuda":
        return CupyBridge(device)
    raise ValueError(f"array ops run on CPU and CUDA, got {device}; move the inputs with .cpu()")


def _narrow(tensor: Tensor) -> Tensor:
    return tensor.bfloat16() if tensor.dtype == torch.float32 else tensor


@overload
def array_op(
    function: Callable[..., Any], *, dtype: torch.dtype | None = None, contiguous: bool = True
) -> ArrayOp: ...
@overload
def array_op(
    *, dtype: torch.dtype | None = None, contiguous: bool = True
) -> Callable[[Callable[..., Any]], ArrayOp]: ...
def array_op(
    function: Callable[..., Any] | None = None,
    *,
    dtype: torch.dtype | None = None,
    contiguous: bool = True,
) -> Any:
    """Turns a function of arrays into a differentiable function of tensors.

    Tensor arguments arrive as CuPy arrays on CUDA and as NumPy arrays on CPU. They share the
    tensors' memory and must not be written to. Other arguments arrive unchanged. The function
    returns an array or a tuple of arrays. CuPy works on torch's current stream and takes its
    memory from torch, so nothing synchronises. Under `torch.compile` the op is a graph break.

    Args:
        dtype: cast floating inputs to this type first, for a kernel written for one type.
        contiguous: hand over C-contiguous arrays, copying those that are not. A raw kernel
            needs that; turn it off for code that follows strides.
    """
    if function is None:
        return functools.partial(ArrayOp, dtype=dtype, contiguous=contiguous)
    return ArrayOp(function, dtype=dtype, contiguous=contiguous)
