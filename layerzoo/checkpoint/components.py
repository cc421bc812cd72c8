"""Builds what a `_target_` names, from plain values.

A config is the user's own and may name anything. A checkpoint may come from a stranger, so it is
built under a `trust` list, and never passes through Hydra or OmegaConf, which would run any
target and read the environment.
"""

import functools
import importlib
import inspect
import os
import re
import sys
import typing
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import nn

from layerzoo.aliases import MOVED
from layerzoo.checkpoint.options import annotation, check_options, named_parameters
from layerzoo.errors import UserError

Spec = dict[str, Any]
"""A `_target_` and its options."""

Trust = Collection[str] | None
"""Packages whose code may run besides layerzoo's and torch.nn's modules; None for no limit."""


def is_trusted(name: str, trust: Trust) -> bool:
    return trust is None or any(f"{name}.".startswith(f"{package}.") for package in trust)


def untrusted(name: str) -> UserError:
    package = name.partition(".")[0]
    return UserError(
        f"The checkpoint asks for {name}, which is not one of layerzoo's or torch.nn's modules. "
        f"If you trust that code, pass --trust {package} (in Python, trust=[{package!r}])."
    )


def is_switched_off(section: str, spec: Spec) -> bool:
    """Whether the section is just `_target_: null`."""
    if spec.get("_target_", ...) is not None:
        return False
    for key in spec.keys() - {"_target_"}:
        raise UserError(f"Unknown key {section}.{key}: the chosen {section} has no settings.")
    return True


def locate(section: str, spec: Mapping[str, Any], trust: Trust = None) -> Callable[..., Any]:
    name = spec.get("_target_") if isinstance(spec, Mapping) else None
    if not isinstance(name, str) or not all(part.isidentifier() for part in name.split(".")):
        raise UserError(f"{section} needs a _target_ such as my_module.MyClass, got {name!r}.")
    name = MOVED.get(name, name)
    # Trusting one of our sources or transforms doesn't open Python's internals behind it.
    trusted = is_trusted(name, () if trust and re.match(r"layerzoo\..*\.__", name) else trust)
    if not trusted and not (is_trusted(name, ("layerzoo", "torch.nn")) and ".__" not in name):
        raise untrusted(name)
    if trusted and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        target = _import(name, trusted)
    except (ImportError, AttributeError) as error:
        if not trusted:
            raise untrusted(name) from error
        raise UserError(
            f"Can't import {name}, the _target_ of {section}: {error}. Check the spelling; a "
            "module of your own must be installed or lie in the working directory."
        ) from error
    is_module = isinstance(target, type) and issubclass(target, nn.Module)
    if not trusted and not (is_module and is_trusted(target.__module__, ("layerzoo", "torch.nn"))):
        raise untrusted(name)
    if not callable(target):
        raise UserError(f"{name}, the _target_ of {section}, is neither a class nor a function.")
    return target


def factory(
    section: str,
    spec: Mapping[str, Any],
    *,
    positional: int = 0,
    offered: Mapping[str, Any] | None = None,
    defaults: Mapping[str, Any] | None = None,
    also: Collection[str] = (),
    later: Collection[str] = (),
    trust: Trust = None,
) -> Callable[..., Any]:
    """The target with its options checked and bound.

    The caller passes the first `positional` arguments. `offered` values go to the parameters of
    their names, if the target has them, and so do the `defaults` that `spec` doesn't set. Keys in
    `also` are read elsewhere, and left out. Those in `later` may be missing or null, for the caller
    to pass; the result's signature shows which.
    """
    target = locate(section, spec, trust)
    parameters = list(named_parameters(target))
    known = {k: v for k, v in (defaults or {}).items() if k not in spec} | dict(offered or {})
    given = {key: value for key, value in known.items() if key in parameters}
    options = {k: v for k, v in spec.items() if k not in ("_target_", "_partial_", *also)}
    left_open = [key for key in later if key in options and options[key] is None]
    options = {key: value for key, value in options.items() if key not in left_open}
    supplied = [*parameters[:positional], *given, *(key for key in later if key not in options)]
    if spec.get("_partial_"):
        supplied += [name for name in parameters if name not in options]
    check_options(section, target, options, supplied=supplied, also=also)

    def create(*arguments: Any, **more: Any) -> Any:
        values = {
            key: _value(f"{section}.{key}", value, annotation(target, key), trust)
            for key, value in options.items()
        }
        try:
            return target(*arguments, **values, **given, **more)
        except UserError:
            raise
        except ValueError as error:
            if str(error).partition(" ")[0] in options:
                raise UserError(f"{section}.{str(error).rstrip('.')}.") from error
            raise UserError(f"{section} ({spec['_target_']}): {error}") from error

    if later:
        bound = functools.partial(target, **options, **dict.fromkeys(left_open))
        create.__signature__ = inspect.signature(bound)  # type: ignore[attr-defined]
    return functools.wraps(target, updated=())(create)


def build_loss(spec: Spec, num_classes: int, trust: Trust = None) -> Callable[..., Any]:
    defaults = {"num_classes": num_classes}
    loss = factory("loss", spec, defaults=defaults, also=("tasks", "one_hot"), trust=trust)()
    if not callable(loss):
        raise UserError(f"{spec['_target_']} must build a module that can be called.")
    return loss


def build_model(model: Spec, layer: Spec | None, trust: Trust = None) -> nn.Module:
    """`model` holds every argument but the layer."""
    parameter = named_parameters(locate("model", model, trust)).get("layer")
    offered = {}
    if layer is not None:
        if parameter is None:
            raise UserError(
                f"{model['_target_']} takes no layer, so layer= would have no effect. "
                "Leave it out, or use model=stack."
            )
        offered["layer"] = factory("layer", layer, positional=3, trust=trust)
    elif parameter is not None and parameter.default is parameter.empty:
        raise UserError(f"{model['_target_']} needs a layer. Add one, such as layer=neighbor_conv.")
    built = factory("model", model, offered=offered, trust=trust)()
    if not isinstance(built, nn.Module):
        raise UserError(f"{model['_target_']} must build a torch.nn.Module.")
    return built


def _import(name: str, trusted: bool) -> Any:
    # pkgutil.resolve_name would hide an ImportError from inside a submodule.
    first, *rest = name.split(".")
    found: Any = importlib.import_module(first)
    for part in rest:
        if hasattr(found, "__path__") and not hasattr(found, part):
            found = importlib.import_module(f"{found.__name__}.{part}")
        else:
            found = getattr(found, part)
        # A package that one of ours has imported would be a way into that package's modules.
        if not trusted and inspect.ismodule(found) and not name.startswith(f"{found.__name__}."):
            raise untrusted(name)
    return found


def _value(section: str, value: Any, hint: Any, trust: Trust) -> Any:
    if isinstance(value, Mapping):
        if "_target_" not in value:
            return {k: _value(f"{section}.{k}", v, Any, trust) for k, v in value.items()}
        create = factory(section, value, trust=trust)
        return create if value.get("_partial_") else create()
    if isinstance(value, list):
        if torch.Tensor in (hint, *typing.get_args(hint)):
            return torch.tensor(value, dtype=torch.float32)
        items = [_value(section, item, Any, trust) for item in value]
        return tuple(items) if typing.get_origin(hint) is tuple else items
    return value
