"""Config files, read as they were typed.

A stored one never passes through OmegaConf, which would take `${...}` in a path for an
interpolation.
"""

import io
import re
from pathlib import Path
from typing import Any

import yaml
from yaml.constructor import ConstructorError

from layerzoo.errors import UserError
from layerzoo.text import read_text

MOST_CHARACTERS, MOST_LEVELS, MOST_VALUES = 1_000_000, 40, 50_000
_TAG = "tag:yaml.org,2002:"


class _Loader(yaml.SafeLoader):
    def construct_whole_number(self, node: yaml.ScalarNode) -> Any:
        if re.fullmatch(r"[-+]?0[\d_]+", node.value):
            problem = f"{node.value} would be read as octal; drop the zero, or put it in quotes"
            raise ConstructorError(None, None, problem, node.start_mark)
        return node.value if ":" in node.value else self.construct_yaml_int(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = []
        for key, _ in node.value:
            if key.value in seen:
                raise ConstructorError(None, None, f"{key.value} a second time", key.start_mark)
            seen.append(key.value)
            if key.tag in (f"{_TAG}bool", f"{_TAG}null", f"{_TAG}float"):  # such as a class "no"
                key.tag = f"{_TAG}str"
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True  # an edit to one key must not reach another


for _side in (_Loader, _Dumper):  # to PyYAML, 1e-3 is text
    _side.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), "-+0123456789"
    )


_Loader.add_constructor(f"{_TAG}int", _Loader.construct_whole_number)
_Loader.add_constructor(f"{_TAG}timestamp", lambda loader, node: node.value)


def read_yaml(path: Path) -> Any:
    text = io.StringIO(read_text(path))
    text.name = path.name  # for the position in an error
    try:
        _check_size(path, text.getvalue())
        return yaml.load(text, _Loader)
    except UserError:
        raise
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}.") from error


def _check_size(path: Path, text: str) -> None:
    """Counts what aliases would expand to, without expanding them."""
    if len(text) > MOST_CHARACTERS:
        raise UserError(f"{path} is too long for a config: over {MOST_CHARACTERS:,} characters.")
    values = 0
    opened: list[list[Any]] = []  # anchor, values before it, levels under it
    anchors: dict[str | None, tuple[int, int]] = {}  # the values and levels under each
    for event in yaml.parse(text, _Loader):
        size, levels = 0, 0
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append([event.anchor, values, 0])
            size = 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before, below = opened.pop()
            anchors[anchor] = values - before, (levels := below + 1)
        elif isinstance(event, yaml.AliasEvent):
            if any(event.anchor == anchor for anchor, *_ in opened):
                raise UserError(f"{path}: *{event.anchor} refers to what holds it.")
            size, levels = anchors.get(event.anchor, (1, 0))
        elif isinstance(event, yaml.ScalarEvent):
            size = 1
        values += size
        if opened:
            opened[-1][2] = max(opened[-1][2], levels)
        if len(opened) + levels > MOST_LEVELS:
            raise UserError(f"{path} is nested more than {MOST_LEVELS} levels deep.")
        if values > MOST_VALUES:
            raise UserError(f"{path} has more than {MOST_VALUES:,} values, its aliases counted.")


def to_yaml(config: dict[str, Any]) -> str:
    return yaml.dump(config, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
