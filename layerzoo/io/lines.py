"""Numbered lines and rows of numbers, for every format that is text."""

import codecs
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import BinaryIO

import numpy as np

from layerzoo.io.cloud import FileFormatError, fits

Line = tuple[int, str]

# Lines are parsed in blocks, so memory follows the numbers read and not the text or its claims.
BLOCK_LINES = 1 << 16

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_ASCII_THEN_CR = re.compile(rb"\r(format|DATA) +ascii[ .\d]*\r")


def numbered_lines(stream: BinaryIO, first: int = 1) -> Iterator[Line]:
    """Yields the rest of the stream's lines that aren't blank, in any usual encoding."""
    start = stream.tell()
    encoding = _encoding(stream.read(1 << 16))
    stream.seek(start)
    # An undecodable byte can't pass for a digit, and does no harm in a comment.
    text = io.TextIOWrapper(stream, encoding, errors="replace")
    for number, line in enumerate(text, first):
        if "\0" in line:
            raise FileFormatError(f"line {number}: binary data where text was expected")
        line = line.strip(" \n\ufeff\x1a")
        if line and not line.isspace():
            yield number, line


def with_plain_header(stream: BinaryIO) -> BinaryIO:
    """For headers that are read as bytes: recodes a text file in UTF-16, or with CR line ends."""
    head = stream.read(1 << 16)
    stream.seek(0)
    marked = (encoding for mark, encoding in _BYTE_ORDER_MARKS if head.startswith(mark))
    encoding = next(marked, None)
    if encoding is None and not _ASCII_THEN_CR.search(head):
        return stream
    text = io.TextIOWrapper(stream, encoding or _encoding(head), errors="replace")
    return io.BytesIO(text.read().encode())


def _encoding(head: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if head.startswith(mark):
            return encoding
    for start, encoding in ((1, "utf-16-le"), (0, "utf-16-be")):
        if head[start::2].count(0) > len(head) / 4:
            return encoding
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return "cp1252"
    return "utf-8"


def without_comments(lines: Iterable[Line]) -> Iterator[Line]:
    """Drops everything from a # to the end of its line."""
    for number, line in lines:
        if line := line.partition("#")[0].strip():
            yield number, line


def blocks(lines: Iterable[Line]) -> Iterator[list[Line]]:
    lines = iter(lines)
    while block := list(islice(lines, BLOCK_LINES)):
        yield block


def take(lines: Iterator[Line], count: int, what: str) -> Iterator[Line]:
    """Yields the `count` lines that a header promised."""
    found = 0
    for _, line in zip(range(count), lines, strict=False):
        found += 1
        yield line
    if found < count:
        raise FileFormatError(
            f"truncated: the header promises {count} {what}, but the file ends after {found}"
        )


def expect_end(lines: Iterator[Line]) -> None:
    for number, _ in lines:
        raise FileFormatError(f"line {number}: more rows than the header promises")


def parse_rows(lines: Iterable[Line], width: int) -> np.ndarray:
    """Parses lines of `width` numbers, separated by white space, into float64 (N, width)."""
    tables = [np.empty((0, width))]
    for block in blocks(lines):
        table = load_table([line for _, line in block])
        if table is None or table.shape != (len(block), width):
            table = np.array([parse_row(line, width) for line in block])
        tables.append(table)
    return np.concatenate(tables)


def load_table(rows: Sequence[str], separator: str | None = None) -> np.ndarray | None:
    """Parses equally long rows of numbers at C speed. Returns None for anything else."""
    if not rows or not rows[0]:
        return None
    try:
        return np.loadtxt(rows, delimiter=separator, comments=None, ndmin=2)
    except ValueError:
        return None


def parse_row(line: Line, width: int | None = None) -> list[float]:
    number, text = line
    cells = text.split()
    if width is not None and len(cells) != width:
        raise FileFormatError(f"line {number}: expected {width} values, found {len(cells)}")
    values = []
    for cell in cells:
        try:
            # Exporters that follow the system's language write decimal commas.
            values.append(float(cell.replace(",", ".")))
        except ValueError:
            raise FileFormatError(f"line {number}: {cell[:40]!r} is not a number") from None
    return values


def as_declared(values: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
    """Casts parsed numbers to the type that a header gives them."""
    if dtype.kind != "f" and not fits(values, dtype):
        row = next(i for i in range(len(values)) if not fits(values[i : i + 1], dtype))
        raise FileFormatError(f"row {row + 1}: {name} is {values[row]}, which is no {dtype.name}")
    with np.errstate(over="ignore"):
        return values.astype(dtype)
