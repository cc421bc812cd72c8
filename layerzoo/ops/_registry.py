"""Declares an op to torch: its schema, its default kernel, its fake kernel and its gradient."""

import re
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad

from layerzoo import native

_LIBRARY = torch.library.Library("layerzoo", "FRAGMENT")
# How the messages of the kernels' std::invalid_argument begin.
_BAD_ARGUMENT = re.compile(r"\w*lengths must |expected |the input is too large")


def define(
    schema: str,
    *,
    library: str,
    reference: Callable[..., Any],
    fake: Callable[..., Any],
    backward: Callable[..., Any] | None = None,
    setup_context: Callable[..., None] | None = None,
) -> Callable[..., Any]:
    """Defines `torch.ops.layerzoo.<name>`, whose first argument is a tensor.

    Its first call on a device loads `library`, whose kernels then take over in the dispatcher, so
    later calls pay nothing and torch.compile never sees a build. Without native code, `reference`
    runs. With no `backward`, the results carry no gradient. The returned function takes every
    argument of the schema, by position.
    """
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    op = getattr(torch.ops.layerzoo, name).default

    def load_or_run_reference(first: torch.Tensor, *rest: Any, **options: Any) -> Any:
        device = first.device
        for argument in (first, *rest):  # These come here too, as no native kernel takes them.
            if isinstance(argument, torch.Tensor) and argument.layout != torch.strided:
                raise TypeError(f"{name} takes dense tensors, got {argument.layout}")
        if not native.load(library, device):
            with torch.no_grad(), torch.autocast(device.type, enabled=False):
                return _as_fresh(reference(first, *rest, **options))
        if not op.has_kernel_for_dispatch_key(getattr(torch.DispatchKey, device.type.upper())):
            raise native.BuildError(f"{library} registers no {device.type} kernel for {name}")
        return op(first, *rest, **options)

    _LIBRARY.impl(name, load_or_run_reference, "CompositeExplicitAutograd")
    torch.library.register_fake(op, fake, lib=_LIBRARY)
    if backward is None:
        _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
        return _with_value_errors(op)
    torch.library.register_autograd(op, backward, setup_context=setup_context, lib=_LIBRARY)
    return _with_eager_shortcut(_with_value_errors(op), name, backward, setup_context)


def _with_value_errors(op: Callable[..., Any]) -> Callable[..., Any]:
    """torch 2.16 reports std::invalid_argument as a RuntimeError, and 2.13 as a ValueError."""

    def call(*arguments: Any) -> Any:
        try:
            return op(*arguments)
        except RuntimeError as error:
            if _BAD_ARGUMENT.match(str(error)):
                raise ValueError(str(error)) from None
            raise

    return call


def _with_eager_shortcut(
    op: Callable[..., Any],
    name: str,
    backward: Callable[..., Any],
    setup_context: Callable[..., None] | None,
) -> Callable[..., Any]:
    """Calls `op` with the same gradient, but without the dispatcher's trip back into Python.

    That trip takes longer than a small kernel does. Compiled and exported programs get `op` itself.
    """

    def forward(ctx: Any, *arguments: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            result = op(*arguments)
        if setup_context is not None:
            setup_context(ctx=ctx, inputs=arguments, output=result)
        return result

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(name, (torch.autograd.Function,), methods)

    def call(*arguments: Any) -> Any:
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return op(*arguments)
        if forward_ad._current_level >= 0:
            refuse_tangents(name, *arguments)
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments):
            return function.apply(*arguments)
        with torch._C._AutoDispatchBelowAutograd():
            return op(*arguments)

    return call


def refuse_tangents(subject: str, *arguments: Any) -> None:
    """Forward mode would take a result without a tangent for a constant."""
    for value in arguments:
        if isinstance(value, torch.Tensor) and forward_ad.unpack_dual(value).tangent is not None:
            raise NotImplementedError(
                f"{subject} has no forward-mode derivative; use torch.autograd.functional.jvp, "
                "which works by backward passes, or detach the inputs"
            )


def refuse_second_derivative(subject: str) -> Callable[..., NoReturn]:
    """The `backward` of a gradient op that has none: an error, never a dropped term."""

    def backward(*_: Any) -> NoReturn:
        raise RuntimeError(f"{subject} can't be differentiated twice")

    return backward


def _as_fresh(result: Any) -> Any:
    """Results must be laid out as fake kernels promise, and be no views, like native ones."""
    if isinstance(result, torch.Tensor):
        return result.clone(memory_format=torch.contiguous_format)
    return (
        type(result)(map(_as_fresh, result))
        if type(result) is list
        else tuple(map(_as_fresh, result))
    )
