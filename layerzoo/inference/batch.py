"""Working through many files, where one bad file must not stop the rest."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from layerzoo.data.files import about_file, entries, list_files, note_ignored
from layerzoo.data.scenes.memory import is_out_of_memory
from layerzoo.errors import UserError


class Input(NamedTuple):
    path: Path
    name: Path
    """Relative to the folder that was given, or else the file's bare name."""


def find_inputs(paths: list[Path], out: Path) -> list[Input]:
    """The files named and those in the folders named, each once, without earlier results."""
    inputs: dict[str, Input] = {}
    for given in paths:
        found = [Input(given, Path(given.name))]
        if os.path.isdir(given):
            results = Path(os.path.realpath(out))
            clouds, strays = list_files(entries(given))
            if given.resolve() in results.parents:
                clouds = [path for path in clouds if results not in path.resolve().parents]
                strays = [path for path in strays if results not in path.resolve().parents]
            if not clouds:
                raise UserError(f"Found no point-cloud files in {given}.")
            note_ignored(strays, given)
            found = [Input(path, path.relative_to(given)) for path in clouds]
        for item in found:
            inputs.setdefault(os.path.abspath(item.path), item)
    return list(inputs.values())


def prepare_output(out: Path, results: Iterable[Path], inputs: list[Input]) -> None:
    """Make `out`, once it is certain that no result would replace an input under any name."""
    sources = {identity(item.path): item.path for item in inputs}
    for result in results:
        if (file := identity(result)) and file in sources:
            raise UserError(
                f"That would overwrite the input {sources[file]}. Choose another --out."
            )
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise UserError(f"Can't write to {out}: {error.strerror}. Choose another --out.") from error


def identity(path: Path) -> tuple[int, int] | None:
    """The same for all names of a file or folder, and None where there is none."""
    try:
        # Resolved first: `new/../scans` names nothing now, and `scans` once `new` is made.
        status = os.stat(os.path.realpath(path))
    except OSError:
        return None
    return status.st_dev, status.st_ino


def size_of(item: Input) -> int:
    """In bytes, which stand for the work that a file takes."""
    try:
        return max(1, os.path.getsize(item.path))
    except (OSError, ValueError):
        return 1


@contextmanager
def about_input(item: Input) -> Iterator[None]:
    """Turns whatever is wrong with one file into a UserError that names it."""
    with about_file(item.path):
        try:
            yield
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            raise UserError(
                "it doesn't fit in the free memory; a scan is cut into tiles, but the points of "
                "five crops by five must fit, so thin the densest parts"
            ) from error


def printable(text: str, encoding: str = "utf-8") -> str:
    """A file name may hold bytes that are no text, and a terminal may lack some letters."""
    return text.encode(encoding, errors="backslashreplace").decode(encoding)
