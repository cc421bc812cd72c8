"""Checks a config section against the signature of whatever receives it."""

import collections.abc
import inspect
import itertools
import math
import os
import sys
import types
import typing
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal

from torch import Tensor

from layerzoo.errors import UserError, suggest

_NAMES = {bool: "true or false", int: "a whole number", str: "text", type(None): "null"}
_SEQUENCES = (list, tuple, set, collections.abc.Sequence, collections.abc.Iterable)


def named_parameters(target: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(target).parameters.values()
    return {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def annotation(target: Callable[..., Any], name: str) -> Any:
    """The parameter's type; where it has none, what its default implies."""
    parameter = named_parameters(target).get(name)
    if parameter is None:
        return Any
    hint = parameter.annotation
    if isinstance(hint, str):
        holder = types.SimpleNamespace(__annotations__={name: hint})
        try:
            hint = typing.get_type_hints(holder, vars(sys.modules[target.__module__]))[name]
        except (NameError, TypeError, AttributeError):  # imported for type checkers only
            return Any
    if hint is parameter.empty:
        return {bool: bool, int: float, float: float}.get(type(parameter.default), Any)
    return hint


def check_options(
    section: str,
    target: Callable[..., Any],
    options: Mapping[str, Any],
    *,
    supplied: Collection[str] = (),
    also: Collection[str] = (),
) -> None:
    """Refuse unknown keys, missing keys and wrong types.

    `supplied` are parameters that the trainer fills in; `also` are keys read by someone else.
    """
    parameters = named_parameters(target)
    open_ended = any(p.kind == p.VAR_KEYWORD for p in inspect.signature(target).parameters.values())
    prefix = f"{section}." if section else ""
    for key, value in options.items():
        if key in supplied:
            raise UserError(f"{prefix}{key} is set by the trainer. Remove it from the config.")
        if key not in parameters and not open_ended:
            known = (prefix + name for name in [*parameters, *also] if name not in supplied)
            raise UserError(
                f"Unknown key {prefix}{key}. {suggest(f'{prefix}{key}', known)} "
                f"If a config file sets it, '~{prefix}{key}' takes it out."
            )
        check_type(f"{prefix}{key}", value, annotation(target, key))
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in options and name not in supplied:
            raise UserError(f"{prefix}{name} is not set. Add {prefix}{name}=VALUE.")


def read_settings(section: str, kind: Callable[..., Any], spec: Mapping[str, Any]) -> Any:
    """An instance of `kind`, from those keys of `spec` that it names."""
    values = {key: spec[key] for key in named_parameters(kind) if key in spec}
    check_options(section, kind, values)
    return kind(**values)


def check_least(section: str, values: Mapping[str, Any], **limits: int) -> None:
    for key, limit in limits.items():
        if values.get(key) is not None and values[key] < limit:
            raise UserError(f"{section}.{key} must be {limit} or more, got {values[key]}.")


def check_type(key: str, value: Any, hint: Any) -> None:
    fits, wanted = _judge(value, hint)
    if not fits:
        raise UserError(f"{key} must be {wanted}, got {value!r}.")


def _judge(value: Any, hint: Any) -> tuple[bool, str]:
    """Whether the value is of this type, and the type in words."""
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        verdicts, words = zip(*(_judge(value, option) for option in arguments), strict=True)
        return any(verdicts), " or ".join(dict.fromkeys(words))
    if origin is Literal:
        return value in arguments, " or ".join(dict.fromkeys(map(str, arguments)))
    if isinstance(hint, type) and hint in _NAMES:
        return type(value) is hint, _NAMES[hint]
    if hint is float:
        return type(value) in (int, float) and not math.isnan(value), "a number"
    if origin in _SEQUENCES:
        is_list, kinds, wanted = isinstance(value, list | tuple), arguments[:1], "a list"
        if origin is tuple and arguments and ... not in arguments:
            kinds, wanted = arguments, f"a list of {len(arguments)}"
            is_list = is_list and len(value) == len(arguments)
        fits = is_list and all(fit for fit, _ in map(_judge, value, itertools.cycle(kinds)))
        each = _judge(None, kinds[0])[1] if kinds else ""
        return fits, f"{wanted} (each {each})" if each else wanted
    if hint is Any or hint is object or not isinstance(origin, type):
        return True, ""
    if issubclass(origin, os.PathLike):
        return isinstance(value, str), "a path"
    if issubclass(origin, Tensor):
        return isinstance(value, list), "a list"
    return isinstance(value, Mapping), "a mapping"  # such as a nested `_target_`
