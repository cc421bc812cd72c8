"""A user's function seen as a flat list of inputs, each of which may have a gradient."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor


class Signature:
    """Flattens a call to `(values, keywords)`; the last `len(keywords)` values go by keyword."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise TypeError(f"expected a function, got {function!r}")
        self.function_name: str = getattr(function, "__name__", type(function).__name__)
        # Ufuncs and CuPy kernels have no usable signature, so their calls are taken as they come.
        plain = inspect.unwrap(function)
        self._signature = inspect.signature(plain) if inspect.isfunction(plain) else None
        parameters = self._signature.parameters.values() if self._signature else ()
        self._positional = [
            p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        ]
        # A call with this many arguments, all positional, needs no binding.
        self._complete = len(parameters) if len(self._positional) == len(parameters) else None

    def flatten(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[list[Any], tuple[str, ...]]:
        if len(args) == self._complete and not kwargs:
            return list(args), ()
        if self._signature:
            try:
                bound = self._signature.bind(*args, **kwargs)
            except TypeError as error:
                raise TypeError(f"{self.function_name}: {error}") from None
            bound.apply_defaults()
            args, kwargs = bound.args, bound.kwargs
        return [*args, *kwargs.values()], tuple(kwargs)

    def name(self, position: int, values: Sequence[Any], keywords: Sequence[str] = ()) -> str:
        """How a message refers to an input."""
        first_keyword = len(values) - len(keywords)
        if position >= first_keyword:
            return f"input '{keywords[position - first_keyword]}'"
        if position < len(self._positional):
            return f"input '{self._positional[position]}'"
        return f"input {position}"

    def check_gradients(
        self, returned: Any, values: Sequence[Any], keywords: Sequence[str]
    ) -> tuple[Tensor | None, ...]:
        """`returned` as a tuple whose every entry is None or fits the input at its position."""
        gradients = tuple(returned) if isinstance(returned, (tuple, list)) else (returned,)
        if len(gradients) > len(values):
            raise ValueError(
                f"{self.function_name}: got {len(gradients)} gradients for {len(values)} inputs; "
                "return one per input, in order"
            )
        for position, gradient in enumerate(gradients):
            if gradient is not None and (fault := _find_fault(gradient, values[position])):
                kind, problem = fault
                name = self.name(position, values, keywords)
                raise kind(f"{self.function_name}: the gradient of {name} {problem}")
        return gradients


def call(
    function: Callable[..., Any], values: Sequence[Any], keywords: Sequence[str], *leading: Any
) -> Any:
    """Undoes `Signature.flatten`."""
    if not keywords:
        return function(*leading, *values)
    split = len(values) - len(keywords)
    return function(*leading, *values[:split], **dict(zip(keywords, values[split:], strict=True)))


def accepts(
    function: Callable[..., Any], values: Sequence[Any], keywords: Sequence[str], *leading: Any
) -> bool:
    """False if `call` is sure to fail for the number or the names of its arguments."""
    try:
        call(inspect.signature(function).bind, values, keywords, *leading)
    except ValueError:  # It has no signature to go by.
        return True
    except TypeError:
        return False
    return True


def holds_tensor(value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        return any(holds_tensor(item) for item in value)
    return isinstance(value, Tensor)


def _find_fault(gradient: Any, value: Any) -> tuple[type[Exception], str] | None:
    if not isinstance(gradient, Tensor):
        return TypeError, (
            f"must be a tensor or None, got {type(gradient).__name__}; "
            "to compute it with NumPy or CuPy, call an array_op"
        )
    if not isinstance(value, Tensor):
        return TypeError, (
            f"must be None, as that input is a {type(value).__name__}; "
            "return one gradient or None per input, in order"
        )
    if gradient.shape != value.shape:
        # Autograd would sum a broadcastable gradient silently, which hides most such mistakes.
        return ValueError, (
            f"must have its shape, {tuple(value.shape)}, got {tuple(gradient.shape)}; "
            "if the input was broadcast, use gradient.sum_to_size(input.shape)"
        )
    if gradient.device != value.device:
        return ValueError, f"must be on its device, {value.device}, got {gradient.device}"
    return None
