"""Delimited text, as programs export it and as people save it from spreadsheets."""

import re
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

import numpy as np

from layerzoo.io.cloud import FileFormatError, PointCloud, fits, from_columns
from layerzoo.io.lines import Line, blocks, load_table, numbered_lines
from layerzoo.io.text_ambiguity import refuse_ambiguous
from layerzoo.io.text_layout import (
    AXES,
    COMMENT,
    MISSING,
    NUMBER,
    Layout,
    detect,
    is_comment,
    separator_of_row,
    split,
    stated_count,
)
from layerzoo.io.text_writer import write

__all__ = ["is_prose", "read", "write"]

_HEAD_LINES = 1000  # The titles, the header and the first rows are looked for among these.
_TRAILING_COMMENT = re.compile(rf'\s+{COMMENT}(?<!%)(?=[^"]*$)')
_THREE_FIGURES = re.compile(r"\W*(?:\d[\deEdD]*(?:\W+|$)){3,}")
_EXACT_INTEGERS = 2**53


def read(path: Path) -> PointCloud:
    with path.open("rb") as stream:
        lines = numbered_lines(stream)
        raw_head = list(islice(lines, _HEAD_LINES))
        head = list(_cleaned(raw_head))
        layout, header_end = detect(head, path.suffix.lower())
        body = [line for line in head if line[0] > header_end]
        words, unseen = _columns_of_words(body, layout)
        refuse_ambiguous(body, layout, words | unseen)
        # A separator other than space shows where a word ends, so words may hold a #.
        spared = set() if layout.separator == " " else words | unseen
        rows = _rows(_cleaned(chain(raw_head, lines), layout.separator, spared), layout, header_end)
        parts = [_parse_block(block, layout, words | unseen) for block in blocks(rows)]
    columns = {}
    for i, name in enumerate(layout.names):
        column = np.concatenate([part[i] for part in parts] or [np.empty(0)])
        columns[name] = _numbers_if_possible(column, name, layout) if i in unseen else column
    return from_columns(columns, source=layout)


def is_prose(path: Path) -> bool:
    """Says whether a file is text without rows of points, even unreadable ones: a README, say."""
    with path.open("rb") as stream:
        try:
            head = [text for _, text in islice(_cleaned(numbered_lines(stream)), _HEAD_LINES)]
        except FileFormatError:
            return False
    figures = sum(_THREE_FIGURES.fullmatch(text) is not None for text in head)
    return not any(map(separator_of_row, head)) and 2 * figures <= len(head)


def _cleaned(
    lines: Iterable[Line], separator: str = " ", spared: Container[int] = ()
) -> Iterator[Line]:
    """Drops a spreadsheet's empty rows, and comments that start in no column of `spared`."""
    for number, text in lines:
        if ("#" in text or "//" in text) and not is_comment(text):
            cuts = (text[: mark.start()] for mark in _TRAILING_COMMENT.finditer(text))
            text = next((c for c in cuts if len(split(c, separator)) - 1 not in spared), text)
        if text.strip(' \t,;|"'):
            yield number, text


def _rows(lines: Iterable[Line], layout: Layout, header_end: int) -> Iterator[Line]:
    """Yields the rows of points, and holds them to the counts that the file states."""
    promise: tuple[int, int] | None = None
    found = 0
    preamble = set()

    def check() -> None:
        if promise is not None and promise[1] != found:
            raise FileFormatError(
                f"line {promise[0]} promises {promise[1]} points, but {found} follow"
            )

    for number, text in lines:
        if is_comment(text) or text in preamble:  # Joined files repeat their header.
            continue
        # PTS files have a count before each scan; elsewhere a lone number is a damaged row.
        count = stated_count(text) if promise is not None or found == 0 else None
        if count is not None:
            check()
            promise, found = (number, count), 0
        elif number > header_end:
            found += 1
            yield number, text
        elif layout.titles:
            preamble.add(text)
    check()


def _columns_of_words(body: list[Line], layout: Layout) -> tuple[set[int], set[int]]:
    """Finds the fields that hold mostly words, and those without a value so far.

    In the other fields, a stray word is an error.
    """
    fields = {i for i, name in enumerate(layout.names) if name not in AXES}
    balance: Counter[int] = Counter()
    for _, text in body:
        for i, cell in enumerate([] if is_comment(text) else split(text, layout.separator)):
            if cell.lower() not in MISSING:
                balance[i] += -1 if NUMBER.fullmatch(cell) else 1
    return {i for i in fields if balance[i] > 0}, fields - balance.keys()


def _numbers_if_possible(words: np.ndarray, name: str, layout: Layout) -> np.ndarray:
    cells = words.tolist()
    try:
        return _parse_column(cells, range(len(cells)), name, layout)
    except FileFormatError:
        return words


def _parse_block(block: list[Line], layout: Layout, words: set[int]) -> list[np.ndarray]:
    columns = None if words else _parse_plain_numbers(block, layout)
    if columns is None:
        cells = zip(*(_cells(line, layout) for line in block), strict=True)
        numbers = [number for number, _ in block]
        columns = [
            np.array(column) if i in words else _parse_column(column, numbers, name, layout)
            for i, (name, column) in enumerate(zip(layout.names, cells, strict=True))
        ]
    return [
        column.astype(np.int64) if name not in AXES and fits(column, np.int64) else column
        for name, column in zip(layout.names, columns, strict=True)
    ]


def _parse_plain_numbers(block: list[Line], layout: Layout) -> list[np.ndarray] | None:
    """The fast path. Returns None wherever a cell needs a closer look."""
    text = "\n".join(line for _, line in block)
    marks = {mark for mark in ".," if mark != layout.separator and mark in text}
    if len(marks | {layout.decimal} - {None}) > 1:
        return None
    if "," in marks:
        text = text.replace(",", ".")
    table = load_table(text.split("\n"), None if layout.separator == " " else layout.separator)
    if table is None or table.shape[1] != len(layout.names):
        return None
    if (np.abs(table) >= _EXACT_INTEGERS).any():
        return None
    layout.decimal = next(iter(marks), layout.decimal)
    return list(table.T)


def _cells(line: Line, layout: Layout) -> list[str]:
    number, text = line
    width = len(layout.names)
    for separator in (layout.separator, *{" ": "\t", "\t": " "}.get(layout.separator, "")):
        cells = split(text, separator)
        if len(cells) >= width and not any(cells[width:]):
            return cells[:width]
    raise FileFormatError(
        f"line {number}: expected {width} columns, "
        f"found {len(split(text, layout.separator))} in {text[:60]!r}"
    )


def _parse_column(
    cells: Sequence[str], lines: Iterable[int], name: str, layout: Layout
) -> np.ndarray:
    numbers = []
    for cell, number in zip(cells, lines, strict=True):
        if name not in AXES and cell.lower() in MISSING:
            cell = "nan"
        if not NUMBER.fullmatch(cell):
            hint = (
                "; remove the thousands separators"
                if re.search(r"\d[ ,.'\xa0]\d{3}[.,]", cell)
                else ""
            )
            raise FileFormatError(f"line {number}: {name} is {cell[:40]!r}, not a number{hint}")
        mark = "," if "," in cell else "." if "." in cell else None
        if mark and layout.decimal not in (None, mark):
            raise FileFormatError(
                f"line {number}: {name} is {cell!r}, but other numbers have {layout.decimal!r} as "
                "their decimal mark; use one mark, and no thousands separators"
            )
        layout.decimal = mark or layout.decimal
        numbers.append(cell.replace(",", ".").replace("−", "-"))
    try:  # Integers first: float64 would round a timestamp in nanoseconds.
        return np.array([int(number) for number in numbers], dtype=np.int64)
    except (ValueError, OverflowError):
        return np.array(numbers, dtype=np.float64)
