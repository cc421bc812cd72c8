"""Reads delimited text: NumPy parses plain numbers, and the csv module quoted cells."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np

from layerzoo.io.cloud import FileFormatError, PointCloud, fits, from_columns
from layerzoo.io.lines import BLOCK_LINES, EXACT_INTEGERS, Line, blocks, load_table, stripped
from layerzoo.io.streaming import Scan, Wanted
from layerzoo.io.text.ambiguity import refuse_ambiguous
from layerzoo.io.text.cells import (
    MISSING,
    NUMBER,
    OTHER_NAN,
    SPREADSHEET_ERROR,
    UNLABELLED,
    is_comment,
    row_cells,
    separator_of_row,
    thousands_hint,
)
from layerzoo.io.text.layout import AXES, Layout, detect
from layerzoo.io.text.rows import cleaned, point_rows, records
from layerzoo.text import encoding_of

_HEAD_LINES = 1000  # The titles, the header and the first rows are looked for among these.
_THREE_FIGURES = re.compile(r"\W*(?:\d[\deEdD]*(?:\W+|$)){3,}")
_OTHER_NAN = re.compile(rf"[-+−]?(?:{OTHER_NAN})", re.IGNORECASE)
_GAPS = MISSING | UNLABELLED


class Table:
    """A file whose layout is known from its first lines.

    Attributes:
        words: the fields that hold a word there.
        marked: those that hold no number there, but a word such as "unknown".
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        uncut = dict(islice(stripped(records(path)), _HEAD_LINES))
        head = list(cleaned(uncut.items()))
        self.layout, self._header_end = detect(head, uncut, path.suffix.lower())
        self.layout.encoding = encoding_of(path)
        body = [line for line in head if line[0] > self._header_end]
        above = {text for number, text in head if number <= self._header_end}
        rows = [line for line in body if line[1] not in above and not is_comment(line[1])]
        self.words, self.marked, self._no_numbers = _kinds_of_fields(rows, self.layout)
        refuse_ambiguous(body, self.layout, self.words | self._no_numbers)

    def rows(self) -> Iterator[Line]:
        separator = self.layout.separator
        # A separator other than space shows where a word ends, so words may hold a #.
        spared = set() if separator == " " else self.words | self._no_numbers
        lines = cleaned(records(self._path), separator, spared)
        return point_rows(lines, self.layout, self._header_end)

    def blocks(self, size: int = BLOCK_LINES) -> Iterator[list[np.ndarray]]:
        """Yields the columns of some rows at a time, at least once. Words are objects."""
        block = None
        for block in blocks(self.rows(), size):
            yield _parse_block(block, self.layout, self.words)
        if block is None:
            yield [np.empty(0) for _ in self.layout.names]

    def cloud(self, columns: Iterable[np.ndarray]) -> PointCloud:
        named = zip(self.layout.names, map(_compact, columns), strict=True)
        return from_columns(dict(named), source=self.layout)


def read(path: Path) -> PointCloud:
    table = Table(path)
    columns = list(zip(*table.blocks(), strict=True))
    words = {i for i, parts in enumerate(columns) if any(part.dtype.hasobject for part in parts)}
    words |= {i for i in table.marked - words if all(np.isnan(part).all() for part in columns[i])}
    if words - table.words:  # Again, for how the cells before the first word were spelt.
        table.words |= words
        columns = list(zip(*table.blocks(), strict=True))
    return table.cloud(map(np.concatenate, columns))


def scan(path: Path, wanted: Wanted, size: int) -> Scan:
    table = Table(path)
    return Scan(map(table.cloud, table.blocks(size)))


def is_prose(path: Path) -> bool:
    """Says whether a file is text without rows of points, even unreadable ones: a README, say."""
    try:
        head = [text for _, text in islice(cleaned(records(path)), _HEAD_LINES)]
    except ValueError:
        return False
    figures = sum(_THREE_FIGURES.fullmatch(text) is not None for text in head)
    return not any(map(separator_of_row, head)) and 2 * figures <= len(head)


def _kinds_of_fields(rows: list[Line], layout: Layout) -> tuple[set[int], set[int], set[int]]:
    """The fields with a word, those with only marks for a gap, and all without a number."""
    found: defaultdict[int, set[str]] = defaultdict(set)
    for number, text in rows:
        # A row may be short here, as what follows a # is cut off until the words are known.
        width = len(layout.names)
        if layout.separator == "\t" and 3 < text.count("\t") + 1 < width:
            width = text.count("\t") + 1
        with suppress(FileFormatError):  # A damaged row is reported in its turn.
            for i, cell in enumerate(row_cells(number, text, layout.separator, width)[1]):
                found[i].add(cell.lower())
    words, marked, no_numbers = set(), set(), set()
    for i in (i for i, name in enumerate(layout.names) if name not in AXES):
        values = found[i] - _GAPS
        if not any(map(NUMBER.fullmatch, values)):
            no_numbers.add(i)
        if not all(NUMBER.fullmatch(value) or _is_lost(value.upper()) for value in values):
            words.add(i)
        elif i in no_numbers and found[i] - MISSING:
            marked.add(i)
    return words, marked, no_numbers


def _is_lost(cell: str) -> bool:
    return SPREADSHEET_ERROR.fullmatch(cell) is not None


def _compact(column: np.ndarray) -> np.ndarray:
    """Words as NumPy's strings, unless padding all to the longest would multiply their size."""
    if not column.dtype.hasobject:
        return column
    lengths = np.fromiter(map(len, column), np.int64, len(column))
    return column.astype(str) if lengths.max() <= 4 * lengths.mean() + 64 else column


def _parse_block(block: list[Line], layout: Layout, words: set[int]) -> list[np.ndarray]:
    texts = [text for _, text in block]
    columns = None if words else _plain_numbers(texts, layout.separator, len(layout.names), layout)
    if columns is None:
        rows = (row_cells(*line, layout.separator, len(layout.names))[1] for line in block)
        numbers = [number for number, _ in block]
        columns = [
            np.array(cells, object) if i in words else _parse_column(cells, numbers, name, layout)
            for i, (name, cells) in enumerate(
                zip(layout.names, zip(*rows, strict=True), strict=True)
            )
        ]
    return [
        column.astype(np.int64) if name not in AXES and fits(column, np.int64) else column
        for name, column in zip(layout.names, columns, strict=True)
    ]


def _plain_numbers(
    rows: Sequence[str], separator: str, width: int, layout: Layout
) -> list[np.ndarray] | None:
    """The fast path. Returns None wherever a cell needs a closer look."""
    text = "\n".join(rows)
    marks = {mark for mark in ".," if mark != separator and mark in text}
    if len(marks | {layout.decimal} - {None}) > 1:
        return None
    if "," in marks:
        rows = [row.replace(",", ".") for row in rows]
    table = load_table(rows, None if separator == " " else separator)
    if table is None or table.shape != (len(rows), width):
        return None
    if (np.abs(table) >= EXACT_INTEGERS).any():
        return None
    layout.decimal = next(iter(marks), layout.decimal)
    return list(table.T)


def _parse_column(cells: Sequence[str], lines: list[int], name: str, layout: Layout) -> np.ndarray:
    numbers, decimal, is_field = [], layout.decimal, name not in AXES
    filled = ["nan" if cell.lower() in _GAPS else cell for cell in cells] if is_field else cells
    if plain := _plain_numbers(filled, ";", 1, layout):
        return plain[0]
    for cell, number in zip(filled, lines, strict=True):
        if _OTHER_NAN.fullmatch(cell):
            cell = "nan"
        if not NUMBER.fullmatch(cell):
            if is_field and not _is_lost(cell):
                return np.array(cells, object)
            hint = thousands_hint(cell)
            raise FileFormatError(f"line {number}: {name} is {cell[:40]!r}, not a number{hint}")
        mark = "," if "," in cell else "." if "." in cell else None
        if mark and decimal not in (None, mark):
            raise FileFormatError(
                f"line {number}: {name} is {cell!r}, but other numbers have {decimal!r} as "
                "their decimal mark; use one mark, and no thousands separators"
            )
        decimal = mark or decimal
        numbers.append(cell.replace(",", ".").replace("−", "-"))
    layout.decimal = decimal
    try:  # Integers first: float64 would round a timestamp in nanoseconds.
        return np.array([int(number) for number in numbers], dtype=np.int64)
    except (ValueError, OverflowError):
        return np.array(numbers, dtype=np.float64)
