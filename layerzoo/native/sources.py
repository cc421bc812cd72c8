"""What each library is made of.

A folder of csrc with a bind.cpp is a library. Its *.cu files go into the CUDA build and its other
*.cpp files into the CPU build. Any folder whose header it includes is linked in the same way.
"""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from layerzoo.native.errors import BuildError

_PACKAGE = Path(__file__).resolve().parents[1]
# Inside the package when installed from a wheel, beside it in a checkout.
CSRC = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"
BINDING = "bind.cpp"
# Former names of libraries, which commands and programs may still use.
RENAMED: dict[str, str] = {"batch_norm": "fused_layers", "knn": "neighbor_search"}

_INCLUDE = re.compile(rb'^\s*#\s*include\s+"([^"]+)"', re.MULTILINE)


def digest(*parts: str | bytes) -> str:
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return hashed.hexdigest()[:16]


@dataclass(frozen=True)
class Unit:
    """A file to compile, with the text of it and of our headers, by path inside csrc."""

    path: str
    files: dict[str, bytes]

    @property
    def key(self) -> str:
        return digest(self.path, *(part for file in sorted(self.files.items()) for part in file))


def library_names() -> list[str]:
    return sorted(path.parent.name for path in CSRC.glob(f"*/{BINDING}"))


def current_name(library: str) -> str:
    return RENAMED.get(library, library)


def units_of(library: str, device_type: str) -> list[Unit]:
    if not (CSRC / library / BINDING).is_file():
        raise BuildError(
            f"there is no native library {library!r}; choose from {', '.join(library_names())}"
        )
    pattern = "*.cu" if device_type == "cuda" else "*.cpp"
    units = [_read_unit(f"{library}/{BINDING}")]
    linked: set[str] = set()
    while folders := ({library} | _folders(units)) - linked:
        linked |= folders
        for folder in sorted(folders):
            kernels = sorted(path for path in (CSRC / folder).glob(pattern) if path.name != BINDING)
            units += [_read_unit(path.relative_to(CSRC).as_posix()) for path in kernels]
    return units


def _folders(units: Iterable[Unit]) -> set[str]:
    return {PurePosixPath(path).parent.as_posix() for unit in units for path in unit.files}


def _read_unit(path: str) -> Unit:
    files: dict[str, bytes] = {}
    pending = [path]
    while pending:
        name = pending.pop()
        if name in files:
            continue
        try:
            files[name] = (CSRC / name).read_bytes()
        except FileNotFoundError:
            raise BuildError(
                f'{path} includes "{name}", which is not in {CSRC}; '
                'name headers from there, as in "common/dtype.h"'
            ) from None
        pending += [header.decode() for header in _INCLUDE.findall(files[name])]
    return Unit(path, files)
