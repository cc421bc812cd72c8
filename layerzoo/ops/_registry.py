"""Declares an op to torch: its schema, its default kernel, its fake kernel and its gradient."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch.autograd import forward_ad

from layerzoo import native
from layerzoo.ops._transforms import (
    Op,
    differentiable_under_forward_mode,
    is_transformed,
    transformable,
)

_LIBRARY = torch.library.Library("layerzoo", "FRAGMENT")
# How the messages of the kernels' std::invalid_argument begin.
_BAD_ARGUMENT = re.compile(r"\w*(lengths|offsets) must |expected |the input is too large")


class Definition(NamedTuple):
    library: str
    reference: Callable[..., Any]


DEFINITIONS: dict[Any, Definition] = {}  # by op, for the exporters


def define(
    schema: str,
    *,
    library: str,
    reference: Callable[..., Any],
    fake: Callable[..., Any],
    backward: Callable[..., Any] | None = None,
    setup_context: Callable[..., None] | None = None,
    per_cloud: bool = False,
) -> Callable[..., Any]:
    """Defines `torch.ops.layerzoo.<name>`, whose first argument is a tensor.

    Its first call on a device loads `library`, whose kernels then take over in the dispatcher, so
    later calls pay nothing and torch.compile never sees a build. Without native code, `reference`
    runs. With no `backward`, the results carry no gradient. The returned function takes every
    argument of the schema, by position.

    The rules of `torch.func` follow from these. `vmap` calls the op once a sample or, with
    `per_cloud`, once in all: that promises that every tensor and result starts with the dimension
    B, and that clouds don't affect each other. Forward mode differentiates `backward` in `grad`,
    so while grad mode is on, `backward` must call only what has a derivative, or raises for it.
    """
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    op = getattr(torch.ops.layerzoo, name).default
    DEFINITIONS[op] = Definition(library, reference)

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
    # This key is on only inside torch.func, so other calls never meet the kernel.
    transformed = transformable(name, op, backward, setup_context, per_cloud)
    _LIBRARY.impl(name, _with_defaults(op, transformed), "FuncTorchDynamicLayerFrontMode")
    if backward is None:
        _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
        return _with_value_errors(op)

    function = _autograd_function(name, op, backward, setup_context)

    def record(*arguments: Any) -> Any:
        if forward_ad._current_level >= 0:
            return transformed(*arguments)
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments):
            return function.apply(*arguments)
        with torch._C._AutoDispatchBelowAutograd():
            return op(*arguments)

    _LIBRARY.impl(name, _with_defaults(op, record), "Autograd")
    return _with_eager_shortcut(op, function)


def _with_defaults(op: Any, kernel: Op) -> Op:
    """The dispatcher leaves out the last arguments where they equal their defaults."""
    defaults = [argument.default_value for argument in op._schema.arguments]
    return lambda *arguments: kernel(*arguments, *defaults[len(arguments) :])


def _with_value_errors(op: Any) -> Op:
    direct = op._op

    def call(*arguments: Any) -> Any:
        if torch.compiler.is_compiling():
            return op(*arguments)
        try:
            return direct(*arguments)
        except RuntimeError as error:
            _raise_bad_argument(error)
            raise

    return call


def _raise_bad_argument(error: RuntimeError) -> None:
    """torch 2.16 reports std::invalid_argument as a RuntimeError, and 2.13 as a ValueError."""
    if _BAD_ARGUMENT.match(str(error)):
        raise ValueError(str(error)) from None


def _autograd_function(name: str, op: Any, backward: Op, setup_context: Op | None) -> Any:
    direct = op._op

    def forward(ctx: Any, *arguments: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            result = direct(*arguments)
        if setup_context is not None:
            setup_context(ctx=ctx, inputs=arguments, output=result)
        return result

    methods = {
        "forward": staticmethod(forward),
        "backward": staticmethod(differentiable_under_forward_mode(backward)),
    }
    return type(name, (torch.autograd.Function,), methods)


def _with_eager_shortcut(op: Any, function: Any) -> Op:
    """Calls `op` with the same gradient, but without the dispatcher's trip back into Python.

    That trip takes longer than a small kernel does. The shortcut trusts `requires_grad`, which a
    transform's tensors hide, and those can also turn up in a backward pass that is recorded.
    """
    direct = op._op
    apply = super(torch.autograd.Function, function).apply  # less its care for transforms

    def call(*arguments: Any) -> Any:
        if torch.compiler.is_compiling():
            return op(*arguments)
        try:
            if is_transformed() or torch._C._is_tracing():
                return direct(*arguments)
            if torch.is_grad_enabled():
                if torch._C._current_graph_task_id() >= 0:
                    return direct(*arguments)
                if torch._C._any_requires_grad(*arguments):
                    return apply(*arguments)
            with torch._C._AutoDispatchBelowAutograd():
                return direct(*arguments)
        except RuntimeError as error:
            _raise_bad_argument(error)
            raise

    return call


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
