"""Composes a run's config with Hydra, and hands it on as plain values."""

import copy
import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from layerzoo.cli.overrides import PATH_KEYS, Override
from layerzoo.errors import UserError, suggest
from layerzoo.text import read_text
from layerzoo.training.run_folder import Config

SECTIONS = ("data", "model", "layer", "loss", "optimizer", "scheduler", "trainer", "logger")
GROUPS = ("experiment", *SECTIONS)
_FOLDERS = (*GROUPS, "pairing")  # which follows from data and loss, and is not chosen
_SETTINGS = ("seed", "output_dir", "resume", "init_from", "task")

_NAMES_A_LAYER = re.compile(r"^(layer|[^#\n]*/layer) *:", re.MULTILINE)

_PACKAGE = Path(__file__).resolve().parents[1]
BUILT_IN = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


class Catalog:
    """The config files on offer. A user's file hides a built-in one of the same name."""

    def __init__(self, folders: Sequence[Path] = (), primary: str = "config") -> None:
        self._primary = primary.removesuffix(".yaml").removesuffix(".yml")
        self._files: dict[str, Path] = {}
        for folder in (BUILT_IN, *(folder.expanduser() for folder in folders)):
            if not folder.is_dir():
                raise UserError(f"--config-dir {folder} is not a folder.")
            nested = (path for group in _FOLDERS for path in (folder / group).rglob("*"))
            top = (path for name in ("config", self._primary) for path in folder.glob(f"{name}.*"))
            for path in sorted([*top, *nested]):
                if path.suffix.lower() in (".yaml", ".yml") and not path.name.startswith("."):
                    self._files[path.relative_to(folder).with_suffix("").as_posix()] = path
        if self._primary not in self._files:
            raise UserError(f"There is no {self._primary}.yaml. Name its folder with --config-dir.")

    def options(self, group: str) -> list[str]:
        prefix = f"{group}/"
        return sorted(name.removeprefix(prefix) for name in self._files if name.startswith(prefix))

    def targets(self, group: str) -> set[str]:
        """Every `_target_` that the group's files name."""
        texts = (read_text(self._files[f"{group}/{name}"]) for name in self.options(group))
        return {name for text in texts for name in re.findall(r"_target_:\W*([\w.]+)", text)}

    def compose(self, overrides: Sequence[Override]) -> Config:
        config = self._compose_groups([o for o in overrides if o.key in GROUPS])
        chose_layer = any(o.key.partition(".")[0] == "layer" for o in overrides)
        texts = [self._chosen_text(g, name) for g, name in config["choices"].items() if name]
        chose_layer |= any(map(_NAMES_A_LAYER.search, texts))
        is_stack = (config.get("model") or {}).get("_target_") == "layerzoo.models.Stack"
        if config["choices"].get("layer") == "neighbor_conv" and not (chose_layer or is_stack):
            config["layer"] = config["choices"]["layer"] = None  # the default is the stack's
        _set_values(config, overrides)
        try:
            resolved: Any = OmegaConf.to_container(
                OmegaConf.create(config), resolve=True, throw_on_missing=True
            )
        except OmegaConfBaseException as error:
            reason = str(error).splitlines()[0]
            raise UserError(f"Can't work out {error.full_key}: {reason}") from error
        return _finish(resolved)

    def amend(self, stored: Config, overrides: Sequence[Override]) -> Config:
        """A stored config with overrides applied. Nothing stored is interpolated."""
        config = copy.deepcopy(stored)
        for override in overrides:
            group = override.key
            if group in GROUPS and config["choices"].get(group) != override.value:
                if group == "experiment":
                    raise UserError("A stored run can't take another experiment. Set single keys.")
                config[group] = self.compose([override])[group]
                if group == "trainer":  # the run's length is not a matter of that choice
                    config[group]["max_epochs"] = stored[group].get("max_epochs")
                config["choices"][group] = override.value
        _set_values(config, overrides)
        return _finish(config)

    def _chosen_text(self, group: str, option: str) -> str:
        path = self._files[f"{group}/{str(option).removesuffix('.yaml')}"]
        text = read_text(path)
        if not text.strip():
            raise UserError(f"{path} is empty. Put the {group}'s settings in it.")
        return text

    def _compose_groups(self, choices: Sequence[Override]) -> Config:
        for choice in choices:
            options = self.options(choice.key)
            optional = choice.value is None and choice.key in ("experiment", "layer")
            if not optional and str(choice.value) not in options:
                hint = suggest(str(choice.value), options)
                raise UserError(f"There is no {choice.key}={choice.value}. {hint}")
        arguments = [
            f"{c.key}='{c.value}'" if c.value is not None else f"~{c.key}" for c in choices
        ]
        # Hydra reads one merged copy, in UTF-8. Given the folders themselves, it would prefer the
        # built-in files, and miss a `# @package` line behind a byte-order mark.
        with tempfile.TemporaryDirectory() as merged:
            for name, path in self._files.items():
                copied = Path(merged, f"{name}.yaml")
                copied.parent.mkdir(parents=True, exist_ok=True)
                copied.write_text(_normalised(name, path), encoding="utf-8")
            try:
                with hydra.initialize_config_dir(merged, version_base="1.3"):
                    composed = hydra.compose(self._primary, arguments, return_hydra_config=True)
            except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
                reason = str(error).partition("\nConfig search path")[0].strip()
                for name, path in self._files.items():
                    reason = reason.replace(str(Path(merged, f"{name}.yaml")), str(path))
                raise UserError(f"Can't compose the config. {reason}") from error
        config: Any = OmegaConf.to_container(composed)
        chosen = config.pop("hydra")["runtime"]["choices"]
        return {"layer": None, **config, "choices": {group: chosen.get(group) for group in GROUPS}}


def _normalised(name: str, path: Path) -> str:
    """The file's text, with its `# @package` line first: Hydra misses one below a comment."""
    text = read_text(path)
    if package := re.search(r"^\s*#\s*@package\s+(\S+)", text, re.MULTILINE):
        return text if package.start() == 0 else f"# @package {package[1]}\n{text}"
    return f"# @package _global_\n{text}" if name.startswith(("experiment/", "pairing/")) else text


def _set_values(config: Config, overrides: Sequence[Override]) -> None:
    for override in overrides:
        if override.key in GROUPS:
            continue
        *parents, last = override.key.split(".")
        if override.key.partition(".")[0] == "choices":
            raise UserError("choices only records the groups' options. Set one as GROUP=NAME.")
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


def _finish(config: Config) -> Config:
    """Check the top level, and make paths absolute so that the run resumes from anywhere."""
    known = (*_SETTINGS, *SECTIONS)
    if "hydra" in config:
        raise UserError("There are no hydra.* keys. Name a run's folder with output_dir=DIR.")
    for key in config.keys() - {*known, "choices"}:
        sections = {name: config.get(name) for name in SECTIONS}
        homes = [name for name, keys in sections.items() if isinstance(keys, dict) and key in keys]
        hint = f"Did you mean {homes[0]}.{key}?" if homes else suggest(str(key), (*known, *GROUPS))
        raise UserError(f"Unknown key {key}. {hint}")
    for key in known:
        if key not in config:
            raise UserError(f"The config has no {key}. Start from the built-in config.yaml.")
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
        ("trainer.num_nodes", config["trainer"]["num_nodes"], 1),
    ):
        if type(value) is not int or value < least:
            raise UserError(f"{key} must be a whole number, {least} or more, got {value!r}.")
    for key in PATH_KEYS:
        parent, _, name = key.rpartition(".")
        section = config[parent] if parent else config
        path = section.get(name)
        if path is not None and (key, path) != ("resume", "auto"):
            section[name] = os.path.abspath(os.path.expanduser(str(path)))
    return config
