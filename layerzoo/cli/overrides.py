"""The `key=value` arguments of a command line, in Hydra's grammar."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import QuotedString, Transformer
from hydra.errors import HydraException

from layerzoo.errors import UserError

PATH_KEYS = ("output_dir", "resume", "init_from", "data.root", "data.cache_dir")


@dataclass(frozen=True)
class Override:
    key: str
    value: Any
    delete: bool = False


def parse(arguments: list[str], *, sweep: bool = False) -> list[list[Override]]:
    """The overrides of each job. Only a sweep has several jobs."""
    alternatives = [_alternatives(argument, sweep) for argument in arguments]
    return [list(job) for job in itertools.product(*alternatives)]


def _alternatives(argument: str, sweep: bool) -> list[Override]:
    # Keys are checked against signatures later, so Hydra's + for a new key is not needed.
    key, equals, text = argument.lstrip("+").partition("=")
    if key.startswith("~"):
        return [Override(key[1:], None, delete=True)]
    if not equals or not key:
        raise UserError(f"Can't read {argument!r}. Write settings as key=value, without spaces.")
    if key in PATH_KEYS and not text.startswith(("'", '"')):
        several = sweep and key not in ("output_dir", "resume") and not Path(text).exists()
        paths = text.split(",") if several else [text]
        if "" in paths:  # usually a shell variable that is not set
            raise UserError(f"{argument} has an empty path. Name one, or write {key}=null.")
        return [Override(key, None if path == "null" else path) for path in paths]
    try:
        parsed = OverridesParser.create().parse_override(f"key={text}")
        if not parsed.is_sweep_override():
            return [Override(key, parsed.value())]
        values = [_unquote(value) for value in parsed.sweep_iterator(Transformer.identity)]
    except HydraException as error:
        if text.startswith(("[", "{", "'", '"')) or "(" in text:
            raise UserError(
                f"Can't read the value in {argument!r}. Write a list as [a,b] and a mapping as "
                "{a:1,b:2}, and put text with other signs in quotes."
            ) from error
        values = list(text.split(","))  # plain text with a letter or sign that Hydra reserves
    if not values:
        raise UserError(f"{argument} has no values. Write range(FIRST,END), with FIRST below END.")
    if len(values) > 1 and not sweep:
        raise UserError(
            f"{argument} has several values. Add --multirun to `train` to try each, or write a "
            f"list as {key}=[{text}]."
        )
    return [Override(key, value) for value in values]


def _unquote(value: Any) -> Any:
    if isinstance(value, list):
        return [_unquote(item) for item in value]
    if isinstance(value, dict):
        return {_unquote(key): _unquote(item) for key, item in value.items()}
    return value.text if isinstance(value, QuotedString) else value
