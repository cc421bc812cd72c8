"""Numbered lines and rows of numbers, for every format that is text."""

import io
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from layerzoo.io.cloud import FileFormatError, fits
from layerzoo.text import KEEP_BYTES, open_text

Line = tuple[int, str]

# Lines are parsed in blocks, so memory follows the numbers read and not the text or its claims.
BLOCK_LINES = 1 << 16
LONGEST_LINE = _LONGEST_HEADER = 1_000_000
PADDING = " \r\n\ufeff\x1a"
EXACT_INTEGERS = 2**53

_BINARY_BODY = re.compile(rb"^[ \t]*(format|data)[ \t]+binary", re.IGNORECASE | re.MULTILINE)


def raw_lines(path: Path) -> Iterator[Line]:
    """Yields every line, with its ending."""
    with open_text(path) as text:
        for number, line in enumerate(iter(partial(text.readline, LONGEST_LINE + 1), ""), 1):
            if "\0" in line:
                raise FileFormatError(f"line {number}: binary data where text was expected")
            if len(line) > LONGEST_LINE:
                raise FileFormatError(
                    f"line {number} is past the limit of {LONGEST_LINE:,} characters"
                )
            yield number, line


def stripped(lines: Iterable[Line]) -> Iterator[Line]:
    for number, line in lines:
        line = line.strip(PADDING)
        if line and not line.isspace():
            yield number, line


def numbered_lines(path: Path, skip: int = 0) -> Iterator[Line]:
    """Yields the lines that aren't blank, from below the first `skip`."""
    return stripped(islice(raw_lines(path), skip, None))


def header_lines(path: Path) -> Iterator[Line]:
    """Like `raw_lines`, for the start of a PLY or PCD file, whose body may be binary."""
    with path.open("rb") as stream:
        head = stream.read(_LONGEST_HEADER + 1)
    lines = raw_lines(path)
    if _BINARY_BODY.search(head):
        lines = enumerate((line.decode(errors=KEEP_BYTES) for line in io.BytesIO(head)), 1)
    length = 0
    for line in lines:
        length += len(line[1])
        if length > _LONGEST_HEADER:
            raise FileFormatError(
                f"the header doesn't end within the limit of {_LONGEST_HEADER:,} characters"
            )
        yield line


def byte_length(header: Iterable[str]) -> int:
    """Where a binary body starts, given the `header_lines` before it."""
    return len("".join(header).encode(errors=KEEP_BYTES))


def without_comments(lines: Iterable[Line]) -> Iterator[Line]:
    """Drops everything from a # to the end of its line."""
    for number, line in lines:
        if line := line.partition("#")[0].strip():
            yield number, line


def blocks(lines: Iterable[Line], size: int = BLOCK_LINES) -> Iterator[list[Line]]:
    lines = iter(lines)
    while block := list(islice(lines, min(size, BLOCK_LINES))):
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


def as_declared(values: np.ndarray, dtype: np.dtype, name: str, first_row: int = 1) -> np.ndarray:
    """Casts parsed numbers to the type that a header gives them."""
    if dtype.kind != "f" and not fits(values, dtype):
        row = next(i for i in range(len(values)) if not fits(values[i : i + 1], dtype))
        raise FileFormatError(
            f"row {first_row + row}: {name} is {values[row]}, which is no {dtype.name}"
        )
    with np.errstate(over="ignore"):
        return values.astype(dtype)


def long_integers(rows: Iterable[Line], place: slice, dtype: np.dtype, name: str) -> np.ndarray:
    """Parses columns again, since float64 rounds a timestamp in nanoseconds."""
    values = []
    for number, text in rows:
        cells = text.split()[place]
        try:
            values.append(np.array([int(cell) for cell in cells], dtype))
        except (ValueError, OverflowError):
            raise FileFormatError(
                f"line {number}: {name} is {' '.join(cells)}, which is no {dtype.name}"
            ) from None
    return np.stack(values)
