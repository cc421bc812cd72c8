"""The folders of config files, and the plugins through which Hydra reads them."""

import functools
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, ClassVar
from unittest import mock

from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import OmegaConf

from layerzoo.errors import UserError
from layerzoo.runner.yaml_files import read_yaml
from layerzoo.text import read_text

SECTIONS = (
    "data",
    "model",
    "layer",
    "loss",
    "optimizer",
    "scheduler",
    "trainer",
    "logger",
    "callbacks",
)
GROUPS = ("experiment", *SECTIONS)
OPTIONAL = ("experiment", "layer", "callbacks")
"""Groups with the option null, which Hydra's command line lacks."""

_PACKAGE = Path(__file__).resolve().parents[1]
BUILT_IN = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_SCHEME = "layerzoo"
SETTINGS = [key for key in read_yaml(BUILT_IN / "config.yaml") if key not in ("defaults", *GROUPS)]


class Catalog:
    """The config files on offer. A later folder's file hides an earlier one's of the same name."""

    def __init__(self, folders: Sequence[Path] = ()) -> None:
        self.folders = [BUILT_IN, *(folder.expanduser().absolute() for folder in folders)]
        for folder in self.folders:
            if not folder.is_dir():
                raise UserError(f"--config-dir {folder} is not a folder.")

    @classmethod
    def of(cls, hydra: Any) -> "Catalog":
        """The one behind this `hydra` node, in whichever process a launcher has put the job."""
        ours = [source for source in hydra.runtime.config_sources if source.schema == _SCHEME]
        return cls([Path(source.path) for source in reversed(ours[:-1])])

    def options(self, group: str) -> list[str]:
        roots = [folder / group for folder in self.folders]
        found = (p.relative_to(root) for root in roots for p in root.rglob("*") if _is_config(p))
        return sorted({path.with_suffix("").as_posix() for path in found})

    def text(self, name: str) -> str:
        """Of a file such as model/stack; empty if there is none."""
        path = next(filter(None, (_find(folder, name) for folder in reversed(self.folders))), None)
        return read_text(path) if path else ""

    def targets(self, group: str) -> set[str]:
        """Every `_target_` that the group's files name."""
        texts = (self.text(f"{group}/{name}") for name in self.options(group))
        return {name for text in texts for name in re.findall(r"_target_:\W*([\w.]+)", text)}

    def searched(self) -> AbstractContextManager[Any]:
        """Meanwhile, Hydra looks in these folders first."""
        Plugins.instance().register(TypedFiles)
        Plugins.instance().register(FoldersFirst)
        return mock.patch.object(FoldersFirst, "folders", self.folders)


class FoldersFirst(SearchPathPlugin):
    folders: ClassVar[list[Path]] = []

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        for folder in self.folders:
            search_path.prepend("layerzoo", f"{_SCHEME}://{folder}")


class TypedFiles(ConfigSource):
    """A folder of YAML as people save it: in any usual encoding, also as .yml.

    Hydra's own source misses a `# @package` line below a comment or behind a byte-order mark.
    """

    @staticmethod
    def scheme() -> str:
        return _SCHEME

    def load_config(self, config_path: str) -> ConfigResult:
        path, group = _find(Path(self.path), config_path), config_path.partition("/")[0]
        text = read_text(path) if path else "# @package _global_"  # a group's option null
        content = _parsed(path, text) if path else None
        if group in GROUPS and not text.strip():
            raise UserError(f"{path} is empty. Put the {group}'s settings in it.")
        if not isinstance(content, dict | list | None):
            raise UserError(f"{path} must hold settings, as `key: value` with a space.")
        header = re.search(r"^\s*#\s*@package\s+(\S+)", text, re.MULTILINE)
        usual = "_global_" if group in ("experiment", "pairing") else None
        package, config = header[1] if header else usual, OmegaConf.create(content or {})
        return ConfigResult(self.provider, self.full_path(), config, {"package": package})

    def available(self) -> bool:
        return self.is_group("")

    def is_group(self, config_path: str) -> bool:
        # With `--config-dir .`, a folder called notes must not turn that key into a group.
        return config_path not in SETTINGS and Path(self.path, config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        return _is_null(config_path) or _find(Path(self.path), config_path) is not None

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        paths = [*Path(self.path, config_path).glob("[!._]*")]
        groups = {path.name for path in paths if path.is_dir()}
        configs = {path.stem for path in paths if _is_config(path)}
        wanted = {ObjectType.GROUP: groups, ObjectType.CONFIG: configs, None: groups | configs}
        return sorted(wanted[results_filter])


@functools.lru_cache(maxsize=256)
def _parsed(path: Path, text: str) -> Any:
    """Hydra reads each file anew for every job, and twice for the first."""
    return read_yaml(path)


def _is_config(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml") and not path.name.startswith(".")


def _is_null(name: str) -> bool:
    return name.removesuffix(".yaml") in (f"{group}/null" for group in OPTIONAL)


def _find(folder: Path, name: str) -> Path | None:
    stem = folder / re.sub(r"\.ya?ml$", "", name)
    paths = (Path(f"{stem}.{suffix}") for suffix in ("yaml", "yml", "YAML", "YML"))
    return next((path for path in paths if path.is_file()), None)
