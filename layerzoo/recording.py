"""A call, written down as plain values from which it can be made again."""

import functools
import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any


class _NotPlain(Exception):
    pass


def record_call(target: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[str, Any] | None:
    """With its defaults, which may change later. None if an argument can't be written down."""
    call = inspect.signature(target).bind(*args, **kwargs)
    call.apply_defaults()
    try:
        options = {}
        for name, value in call.arguments.items():
            kind = call.signature.parameters[name].kind
            if kind is inspect.Parameter.VAR_KEYWORD:
                options.update(value)
            elif kind is not inspect.Parameter.VAR_POSITIONAL:
                options[name] = value
            elif value:
                return None
        return {"_target_": _import_path(target), **_plain(options)}
    except _NotPlain:
        return None


def record_attributes(instance: Any) -> dict[str, Any] | None:
    """For an object that keeps each argument of its constructor under the same name."""
    options = {}
    for name, parameter in inspect.signature(type(instance)).parameters.items():
        if hasattr(instance, name):
            options[name] = getattr(instance, name)
        elif name not in ("size_average", "reduce"):  # which torch's losses fold into `reduction`
            parts = [part for part in instance.modules() if hasattr(part, name)]
            if not parts or parameter.default is parameter.empty:
                return None
            options[name] = getattr(parts[0], name)
    return record_call(type(instance), **options)


def records_arguments(cls: Any) -> Any:
    """A class decorator: instances get `recorded_arguments`, from which checkpoints build them."""
    constructor = cls.__init__

    @functools.wraps(constructor)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        constructor(self, *args, **kwargs)
        own = type(self) is cls  # a subclass may build something else from the same arguments
        self.recorded_arguments = record_call(cls, *args, **kwargs) if own else None

    cls.__init__ = __init__
    return cls


def _import_path(target: Any) -> str:
    name = getattr(target, "__qualname__", "<")
    if "<" in name or inspect.ismethod(target):  # a lambda, or defined inside a function
        raise _NotPlain
    module = target.__module__
    # Our classes go by their public names, which stay when files move.
    package = ".".join(module.split(".")[:2])
    if module.startswith("layerzoo.") and hasattr(__import__(package, fromlist=[name]), name):
        module = package
    return f"{module}.{name}"


def _plain(value: Any) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, functools.partial) and not value.args:
        return {**_plain(value.func), **_plain(value.keywords)}
    if inspect.isclass(value) or inspect.isfunction(value):
        return {"_target_": _import_path(value), "_partial_": True}
    if hasattr(value, "tolist"):
        return value.tolist()
    raise _NotPlain
