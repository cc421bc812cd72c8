"""Writes that leave either the old file or the new one."""

import contextlib
import csv
import errno
import io
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from layerzoo.errors import UserError

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_FORMULA = re.compile(r" *(?:[=@\t\r\n]|[-+](?![\d.]*(?:e[-+]?\d+)?$))")


def write_atomically(path: Path, content: bytes | memoryview | str) -> None:
    # A sibling, because a rename is atomic only within one file system.
    partial = path.with_name(f".{path.name}.partial")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with open(partial, "wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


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
