"""Gives an op its rules under `torch.func` and forward mode, derived from its gradient alone."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter
from torch._subclasses.functional_tensor import FunctorchFunctionalizeAPI
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

Op = Callable[..., Any]


def is_transformed() -> bool:
    """Whether a tensor may carry a derivative although its `requires_grad` is False."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def transformable(
    name: str, op: Any, backward: Op | None, setup_context: Op | None, per_cloud: bool
) -> Op:
    """`op` as a function that every transform sees through. It takes all arguments by position."""

    def forward(*arguments: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return op(*arguments)

    def setup(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        if backward is None:
            ctx.mark_non_differentiable(*(t for t in tree_leaves(output) if t is not None))
        elif setup_context is not None:
            setup_context(ctx=ctx, inputs=inputs, output=output)
        ctx.result_count = len(tree_leaves(output))
        ctx.constants = [None if isinstance(value, Tensor) else value for value in inputs]
        ctx.save_for_forward(*(value if isinstance(value, Tensor) else None for value in inputs))

    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        if backward is None:
            return (None,) * ctx.result_count
        if op._schema.is_mutable:
            raise NotImplementedError(f"{name} has no forward-mode derivative: it updates a buffer")
        # torch turns forward mode off in here, which would hide this from an enclosing jvp.
        with forward_ad._set_fwd_grad_enabled(True):
            inputs = [
                constant if tensor is None else forward_ad.unpack_dual(tensor).primal
                for tensor, constant in zip(ctx.saved_tensors, ctx.constants, strict=True)
            ]
            return _push_forward(op, inputs, tangents)

    def vmap(info: Any, dims: tuple[Any, ...], *arguments: Any) -> tuple[Any, Any]:
        _refuse_shared_buffers(name, op, dims, arguments)
        rule = _as_more_clouds if per_cloud else _one_by_one
        result = rule(op, info.batch_size, dims, arguments)
        return result, tree_map_only(Tensor, lambda _: 0, result)

    methods = {"forward": forward, "setup_context": setup, "jvp": jvp, "vmap": vmap}
    if backward is not None:
        methods["backward"] = differentiable_under_forward_mode(backward)
    function: Any = type(
        name, (torch.autograd.Function,), {key: staticmethod(f) for key, f in methods.items()}
    )

    def call(*arguments: Any) -> Any:
        if torch._C._are_functorch_transforms_active():
            transform: Any = retrieve_current_functorch_interpreter()
            if transform.key() == torch._C._functorch.TransformType.Functionalize:
                return _functionalized(name, op, transform, arguments)
        return function.apply(*arguments)

    return call


def differentiable_under_forward_mode(backward: Op) -> Op:
    """A `backward` learns from the grad mode that it is being differentiated, by either mode."""

    def call(ctx: Any, *grads: Tensor | None) -> Any:
        if forward_ad._current_level < 0:
            return backward(ctx, *grads)
        with torch.enable_grad():
            return backward(ctx, *grads)

    return call


def without_derivative(message: str, gradient: Tensor, *inputs: Tensor) -> Tensor:
    """Ties a gradient to the inputs it depends on, so that it raises and can't pass for a constant.

    For a `backward` that multiplies its `grad` by something that the forward pass computed.
    """
    if not torch.is_grad_enabled():
        return gradient
    tied: Tensor = _WithoutDerivative.apply(message, gradient, *inputs)
    return tied


class _WithoutDerivative(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(message: str, gradient: Tensor, *inputs: Tensor) -> Tensor:
        return gradient.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.message = inputs[0]

    @staticmethod
    def backward(ctx: Any, *_: Tensor | None) -> NoReturn:
        raise RuntimeError(ctx.message)

    jvp = backward


def _push_forward(op: Op, inputs: list[Any], tangents: Sequence[Tensor | None]) -> tuple[Any, ...]:
    """The Jacobian times the tangents. A gradient is linear in `grad`, so this is its gradient."""
    moving = [
        place
        for place, tangent in enumerate(tangents)
        if tangent is not None and tangent.is_floating_point()
    ]
    is_moved: list[bool] = []

    def run(*values: Tensor) -> list[Tensor]:
        changed = dict(zip(moving, values, strict=True))
        results = tree_leaves(op(*(changed.get(place, old) for place, old in enumerate(inputs))))
        is_moved[:] = [result.requires_grad for result in results]
        return [result for result in results if result.requires_grad]

    results, pull_back = torch.func.vjp(run, *(inputs[place] for place in moving))[:2]
    transposed = torch.func.vjp(pull_back, [torch.zeros_like(result) for result in results])[1]
    pushed = iter(transposed(tuple(tangents[place] for place in moving))[0])
    return tuple(next(pushed) if moved else None for moved in is_moved)


def _as_more_clouds(op: Op, size: int, dims: tuple[Any, ...], arguments: tuple[Any, ...]) -> Any:
    """One call, on the clouds of all samples."""

    def samples_first(value: Any, dim: int | None) -> Any:
        if not isinstance(value, Tensor):
            return value
        return value.expand(size, *value.shape) if dim is None else value.movedim(dim, 0)

    stacked = tree_map(samples_first, arguments, dims)
    batch = stacked[0].shape[:2]
    result = op(*tree_map_only(Tensor, lambda value: value.flatten(0, 1), stacked))
    return tree_map_only(Tensor, lambda value: value.unflatten(0, batch), result)


def _one_by_one(op: Op, size: int, dims: tuple[Any, ...], arguments: tuple[Any, ...]) -> Any:
    """Right for any op."""

    def pick(sample: int, value: Any, dim: int | None) -> Any:
        if dim is None:
            return value
        # With no samples, one of zeros tells the shapes of the results.
        return value.select(dim, sample) if size else value.sum(dim, dtype=value.dtype)

    def stack(*parts: Tensor | None) -> Tensor | None:
        return None if parts[0] is None else torch.stack(parts)[:size]  # type: ignore[arg-type]

    samples = (tree_map(functools.partial(pick, i), arguments, dims) for i in range(max(size, 1)))
    return tree_map(stack, *(op(*sample) for sample in samples))


def _refuse_shared_buffers(
    name: str, op: Any, dims: tuple[Any, ...], arguments: tuple[Any, ...]
) -> None:
    for declared, dim, value in zip(op._schema.arguments, dims, arguments, strict=True):
        if declared.is_write and value is not None and dim is None:
            raise RuntimeError(
                f"{name} updates {declared.name} in place, which vmap's samples can't share; "
                "use eval mode, or give each sample its own"
            )


def _functionalized(name: str, op: Any, transform: Any, arguments: tuple[Any, ...]) -> Any:
    """`torch.func.functionalize` has no rule for an autograd.Function."""
    if op._schema.is_mutable:
        raise NotImplementedError(f"{name} updates a buffer, and can't be functionalized")
    layer: Any = FunctorchFunctionalizeAPI(transform)
    plain = layer.unwrap_tensors(arguments)
    with layer.redispatch_to_next():
        result = op(*plain)
    return layer.wrap_tensors(result)
