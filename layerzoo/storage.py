"""Writes a run's files, and says what to do where that fails."""

import contextlib
import csv
import errno
import io
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from layerzoo.atomic import atomic_write
from layerzoo.errors import UserError

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_FORMULA = re.compile(r" *(?:[=@\t\r\n]|[-+](?![\d.]*(?:e[-+]?\d+)?$))")


def write_atomically(path: Path, content: bytes | memoryview | str) -> None:
    with writing(path), atomic_write(path, sole_writer=True) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def png_of(figure: Any, dpi: int = 110) -> bytes:
    """Of a matplotlib figure."""
    stream = io.BytesIO()
    figure.savefig(stream, format="png", dpi=dpi)
    return stream.getvalue()


def csv_text(rows: Iterable[Iterable[Any]]) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe."""

    def cell(value: Any) -> Any:
        runs = isinstance(value, str) and _FORMULA.match(value)
        return f"'{value}" if runs else value

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(cell, row) for row in rows)
    return text.getvalue()


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        fix = "Check the folder's permissions, or choose another output_dir."
        if error.errno in DISK_FULL:
            fix = "Free some space, or move the run folder to another disk."
        raise UserError(f"Can't write {path}: {error.strerror}. {fix}") from error
