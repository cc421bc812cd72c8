"""From what Hydra has composed to a run's config, as checked, plain values."""

import contextlib
import copy
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from layerzoo.errors import UserError, suggest
from layerzoo.runner.catalog import GROUPS, SECTIONS, SETTINGS, Catalog
from layerzoo.runner.overrides import PATH_KEYS, Override, parse, unescaped
from layerzoo.runner.run_folder import Config, upgraded

_NAMES_A_LAYER = re.compile(r"^(layer|[^#\n]*/layer) *:", re.MULTILINE)
_ESCAPE = "To mean the signs themselves, write \\${ for ${."


@contextlib.contextmanager
def composition_errors() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        cause: BaseException = error
        while (cause.__cause__ or cause.__context__) and not isinstance(cause, UserError):
            cause = cause.__cause__ or cause.__context__  # type: ignore[assignment]
        if isinstance(cause, UserError):
            raise cause from None
        reason = str(error).partition("\nConfig search path")[0].strip()
        if deleted := re.search(r"To append to your config use \+(\S+)=0$", reason):
            raise UserError(f"There is no {deleted[1]} to delete.") from error
        if isinstance(cause, OmegaConfBaseException) and cause is not error:
            reason = f"{reason} {str(cause).splitlines()[0]}".strip()
        hint = f" {_ESCAPE}" if "${" in reason else ""
        raise UserError(f"Can't compose the config. {reason}{hint}") from error


def compose(catalog: Catalog, arguments: list[str], name: str = "config") -> DictConfig:
    """For use outside the application: a job's config. It sets `HydraConfig`, as a job does."""
    with composition_errors(), catalog.searched(), hydra.initialize(version_base="1.3"):
        whole = hydra.compose(name, arguments, return_hydra_config=True)
    HydraConfig.instance().set_config(whole)
    return OmegaConf.masked_copy(whole, [str(key) for key in whole if key != "hydra"])


def given_overrides() -> list[Override]:
    return parse(as_typed(HydraConfig.get().overrides.task))


def as_typed(arguments: Any) -> Any:
    """Hydra keeps the overrides in its config, where reading one would resolve its `${...}`."""
    return OmegaConf.to_container(arguments, resolve=False)


def chosen_texts(node: Any) -> list[str]:
    """Of the files that the `hydra` node names as chosen."""
    catalog = Catalog.of(node)
    return [catalog.text(f"{group}/{name}") for group, name in node.runtime.choices.items()]


def settle(job: DictConfig, output_dir: str | None = None) -> Config:
    """The current job's config. Interpolations see `output_dir`, if one is given."""
    node, overrides = HydraConfig.get(), given_overrides()
    config: Config = {"layer": None, **unescaped(OmegaConf.to_container(job))}
    chosen = {**node.runtime.choices, **{o.key: o.value for o in overrides if o.key in GROUPS}}
    config["choices"] = {group: choice_name(chosen.get(group)) for group in GROUPS}
    chose_layer = any(override.key.partition(".")[0] == "layer" for override in overrides)
    chose_layer |= any(map(_NAMES_A_LAYER.search, chosen_texts(node)))
    model = config.get("model")
    is_stack = isinstance(model, dict) and model.get("_target_") == "layerzoo.models.Stack"
    if config["choices"]["layer"] == "neighbor_conv" and not (chose_layer or is_stack):
        config["layer"] = config["choices"]["layer"] = None  # the default is the stack's
    # A mapping replaces the old one, where Hydra has merged the two.
    mappings = [override for override in overrides if isinstance(override.value, dict)]
    set_values(config, [o for o in overrides if any(m.covers(o.key) for m in mappings)])
    if output_dir:
        config["output_dir"] = output_dir.replace("${", "\\${")
    try:
        resolved: Any = OmegaConf.to_container(
            OmegaConf.create(config), resolve=True, throw_on_missing=True
        )
    except OmegaConfBaseException as error:
        reason = str(error).splitlines()[0].rstrip(".")
        hint = "" if "Missing mandatory" in reason else f" {_ESCAPE}"
        raise UserError(f"Can't work out {error.full_key}: {reason}.{hint}") from error
    return checked(upgraded(resolved))


def amend(stored: Config, fresh: Config, overrides: Sequence[Override]) -> Config:
    """A stored config with the overrides that made `fresh`. Nothing stored is interpolated."""
    config = copy.deepcopy(stored)
    for group in (override.key for override in overrides if override.key in GROUPS):
        if config["choices"].get(group) != fresh["choices"][group]:
            if group == "experiment":
                raise UserError("A stored run can't take another experiment. Set single keys.")
            config[group], config["choices"][group] = fresh[group], fresh["choices"][group]
            if group == "trainer":  # the run's length is not a matter of that choice
                config[group]["max_epochs"] = stored[group].get("max_epochs")
    set_values(config, overrides)
    return checked(upgraded(config))


def choice_name(option: Any) -> str | None:
    if option is not None and not isinstance(option, str):
        option = "+".join(option)
    return None if option in (None, "null", "") else option


def set_values(config: Config, overrides: Sequence[Override]) -> None:
    for override in overrides:
        if override.key in GROUPS:
            continue
        *parents, last = override.key.split(".")
        section = config
        for depth, name in enumerate(parents, start=1):
            if section.get(name) is None:
                section[name] = {}
            section = section[name]
            if not isinstance(section, dict):
                parent = ".".join(parents[:depth])
                raise UserError(f"Unknown key {override.key}: {parent} is a single value.")
        if not override.delete:
            section[last] = copy.deepcopy(override.value)
        elif section.pop(last, ...) is ...:
            raise UserError(f"There is no {override.key} to delete.")


def _one_or_several(logger: dict[str, Any]) -> dict[str, Any]:
    """The built-in files nest their logger under its name, so that a list of them can merge."""
    named = {k: v for k, v in logger.items() if isinstance(v, dict) and "_target_" in v}
    if logger.get("_target_") or not named:
        return logger
    loose = {key: value for key, value in logger.items() if key not in (*named, "_target_")}
    return {**next(iter(named.values())), **loose} if len(named) == 1 else named | loose


def checked(config: Config) -> Config:
    """Check the top level, and make paths absolute so that the run resumes from anywhere."""
    known = (*SETTINGS, *SECTIONS)
    for key in config.keys() - {*known, "choices"}:
        sections = {name: config.get(name) for name in SECTIONS}
        homes = [name for name, keys in sections.items() if isinstance(keys, dict) and key in keys]
        hint = f"Did you mean {homes[0]}.{key}?" if homes else suggest(str(key), (*known, *GROUPS))
        raise UserError(f"Unknown key {key}. {hint}")
    for key in known:
        if key not in config:
            raise UserError(f"The config has no {key}. Start from the built-in config.yaml.")
        if key in SETTINGS and key not in ("task", "notes") and isinstance(config[key], dict):
            raise UserError(
                f"Unknown key {key}.{next(iter(config[key]), '')}: {key} is a single value."
            )
        optional = key == "layer" and config[key] is None
        if key in SECTIONS and not optional and not isinstance(config[key], dict):
            raise UserError(
                f"{key} must be a mapping, got {config[key]!r}. In an experiment file, choose an "
                f"option with `- override /{key}: NAME` under `defaults:`."
            )
    for key in ("devices", "num_nodes", "accelerator"):
        if config["trainer"].get(key) is None:
            raise UserError(
                f"trainer.{key} is not set. A trainer file starts `defaults: [default]`."
            )
    for key, value, least in (
        ("seed", config["seed"], 0),
        ("votes", config["votes"], 1),
        ("trainer.num_nodes", config["trainer"]["num_nodes"], 1),
    ):
        if type(value) is not int or value < least:
            raise UserError(f"{key} must be a whole number, {least} or more, got {value!r}.")
    if not isinstance(config["monitor"], str | None):
        raise UserError(f"monitor must be a name such as val/loss, got {config['monitor']!r}.")
    if config["monitor_mode"] not in (None, "min", "max"):
        raise UserError(f"monitor_mode must be min or max, got {config['monitor_mode']!r}.")
    config["logger"] = _one_or_several(config["logger"])
    start = HydraConfig.get().runtime.cwd  # hydra.job.chdir may have left it
    for key in PATH_KEYS:
        parent, _, name = key.rpartition(".")
        section = config[parent] if parent else config
        path = section.get(name)
        if path is not None and (key, path) != ("resume", "auto"):
            section[name] = os.path.normpath(os.path.join(start, os.path.expanduser(str(path))))
    return config
