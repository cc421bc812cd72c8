"""Functions of NumPy or CuPy arrays as differentiable PyTorch ops."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, overload

import torch
from torch import Tensor
from torch._C._dynamo.eval_frame import get_eval_frame_callback

from layerzoo.interop._arguments import Signature, accepts, call, holds_tensor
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
        node: Any = type(self._name, (_ArrayFunction,), {})
        self._apply = node.apply

    def gradient(self, function: Gradient) -> Gradient:
        """Registers `function(grad, output, *inputs)`, which returns the inputs' gradients.

        It gets tensors, after any cast, and returns one gradient or None per input, in order;
        trailing inputs that need none may be left out. With several outputs, `grad` and `output`
        are tuples, and an integer output's `grad` is None. Written with torch ops or other array
        ops, it can itself be differentiated.
        """
        if not callable(function):
            raise TypeError(f"{self._name}.gradient takes a function, got {function!r}")
        self._gradient = function
        return function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Dynamo must not trace array code. Hiding it takes time, so that is done only if it's on.
        if torch.compiler.is_compiling() or get_eval_frame_callback() is not None:
            return _run_hidden_from_dynamo(self, args, kwargs)
        return self._run(args, kwargs)

    def __reduce__(self) -> str | tuple[Any, ...]:
        # A decorated function has lost its name to the op, so only the op can go by that name.
        name = getattr(self, "__qualname__", self._name)
        found: Any = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        if found is self:
            return name
        build = functools.partial(ArrayOp, dtype=self._dtype, contiguous=self._contiguous)
        return build, (self._function,), {"_gradient": self._gradient}

    def __deepcopy__(self, memo: dict[int, Any]) -> "ArrayOp":
        return self  # as for a function

    def __repr__(self) -> str:
        return f"<array_op {self._name}>"

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        values, keywords = self._signature.flatten(args, kwargs)
        device, has_bfloat16, has_wider = None, False, False
        # Casts and copies stay outside the node, where autograd differentiates them to any order.
        for position, value in enumerate(values):
            if not isinstance(value, Tensor):
                if holds_tensor(value):
                    raise TypeError(
                        f"{self._name}: {self._signature.name(position, values, keywords)} holds "
                        "tensors, which autograd can't see there; pass each as its own argument"
                    )
                continue
            if device is None:
                device = value.device
            elif value.device != device:
                raise ValueError(
                    f"{self._name}: {self._signature.name(position, values, keywords)} must be on "
                    f"{device} like the inputs before it, got {value.device}"
                )
            dtype = value.dtype
            if dtype.is_floating_point:
                if self._dtype:
                    value, dtype = value.to(self._dtype), self._dtype
                if dtype is torch.bfloat16 and value.is_cpu:  # NumPy has no such type.
                    value, has_bfloat16 = value.float(), True
                else:
                    has_wider = True
            if value.is_neg() or (dtype.is_complex and value.is_conj()):
                value = value.resolve_conj().resolve_neg()
            values[position] = value.contiguous() if self._contiguous else value
        if device is None:
            raise TypeError(
                f"{self._name} takes tensors and got none; "
                f"to call it on arrays, use {self._name}.__wrapped__"
            )
        result = self._apply((self, _bridge(device), keywords), *values)
        return _as_bfloat16(result) if has_bfloat16 and not has_wider else result

    def _backward(
        self, grad: Any, output: Any, values: list[Any], keywords: tuple[str, ...]
    ) -> tuple[Tensor | None, ...]:
        if self._gradient is None:
            raise RuntimeError(
                f"{self._name} has no gradient function. Add one: @{self._name}.gradient above "
                "def _(grad, output, *inputs); or detach its inputs if it needs none"
            )
        try:
            returned = call(self._gradient, values, keywords, grad, output)
        except TypeError as error:
            if accepts(self._gradient, values, keywords, grad, output):
                raise
            raise TypeError(
                f"{self._name}: the gradient function must take grad, output and then every "
                "argument of the op, defaults included, as def _(grad, output, *inputs, **options) "
                "does"
            ) from error
        if returned is None:
            raise TypeError(f"{self._name}: the gradient function must return the gradients")
        gradients = self._signature.check_gradients(returned, values, keywords)
        if len(gradients) == len(values):
            return gradients
        for position in range(len(gradients), len(values)):
            if isinstance(values[position], Tensor) and values[position].requires_grad:
                raise ValueError(
                    f"{self._name}: the gradient function returned nothing for "
                    f"{self._signature.name(position, values, keywords)}, which requires grad; "
                    "return a tuple with one gradient or None per input"
                )
        return gradients + (None,) * (len(values) - len(gradients))


# The lazy form of torch.compiler.disable, which would import Dynamo along with this module.
_run_hidden_from_dynamo = torch._disable_dynamo(ArrayOp._run)


class _ArrayFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, setup: tuple[ArrayOp, Bridge, tuple[str, ...]], *values: Any) -> Any:
        op, bridge, keywords = setup
        result = bridge.run(op._function, values, keywords, op._name)
        if True in ctx.needs_input_grad:
            tensors, constants = list(values), {}
            for position, value in enumerate(values):
                if not isinstance(value, Tensor):
                    tensors[position], constants[position] = None, value
            several = isinstance(result, tuple)
            ctx.call = op, keywords, constants, several
            if several:
                ctx.save_for_backward(*tensors, *result)
                ctx.set_materialize_grads(False)  # Integer outputs need no zeros.
            else:
                ctx.save_for_backward(*tensors, result)
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        op, keywords, constants, several = ctx.call
        saved = ctx.saved_tensors
        values, outputs = list(saved[: -len(grads)]), saved[-len(grads) :]
        for position, constant in constants.items():
            values[position] = constant
        if not several:
            return None, *op._backward(grads[0], outputs[0], values, keywords)
        grads = tuple(
            torch.zeros_like(output) if grad is None and output.requires_grad else grad
            for grad, output in zip(grads, outputs, strict=True)
        )
        return None, *op._backward(grads, outputs, values, keywords)


@functools.cache
def _bridge(device: torch.device) -> Bridge:
    if device.type == "cpu":
        return NumpyBridge()
    if device.type == "cuda":
        return CupyBridge(device)
    raise ValueError(f"array ops run on CPU and CUDA, got {device}; move the inputs with .cpu()")


def _as_bfloat16(result: Any) -> Any:
    if isinstance(result, tuple):
        return tuple(map(_as_bfloat16, result))
    return result.bfloat16() if result.dtype == torch.float32 else result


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
