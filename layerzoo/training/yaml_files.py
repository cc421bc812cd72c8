"""A stored config, read by the rules of the files that it was composed from.

Not through OmegaConf, which would take `${...}` in a stored path for an interpolation.
"""

import io
import re
from pathlib import Path
from typing import Any

import yaml
from yaml.constructor import ConstructorError

from layerzoo.errors import UserError
from layerzoo.text import read_text


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = []
        for key, _ in node.value:
            if key.value in seen:
                raise ConstructorError(None, None, f"{key.value} a second time", key.start_mark)
            seen.append(key.value)
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True  # an edit to one key must not reach another


for _side in (_Loader, _Dumper):  # to PyYAML, 1e-3 is text
    _side.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), "-+0123456789"
    )


def read_yaml(path: Path) -> Any:
    text = io.StringIO(read_text(path))
    text.name = path.name  # for the position in an error
    try:
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}.") from error


def to_yaml(config: dict[str, Any]) -> str:
    return yaml.dump(config, Dumper=_Dumper, sort_keys=False)
