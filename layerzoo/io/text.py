"""Delimited text, as programs export it and as people save it from spreadsheets."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import BinaryIO

import numpy as np

from layerzoo.io.cloud import FileFormatError, PointCloud, fits, from_columns, scalar_columns
from layerzoo.io.lines import BLOCK_LINES, Line, blocks, load_table, numbered_lines
from layerzoo.io.text_layout import (
    COMMENT,
    MISSING,
    NUMBER,
    Layout,
    default_names,
    detect,
    is_comment,
    separator_of_row,
    split,
    stated_count,
)

_HEAD_LINES = 1000  # The titles, the header and the first rows are looked for among these.
_AXES = ("x", "y", "z")
_TRAILING_COMMENT = re.compile(rf'\s+{COMMENT}(?<!%)[^"]*$')
_EXACT_INTEGERS = 2**53


def read(path: Path) -> PointCloud:
    with path.open("rb") as stream:
        lines = _cleaned(numbered_lines(stream))
        head = list(islice(lines, _HEAD_LINES))
        layout, header_end = detect(head, path.suffix.lower())
        header = dict(head).get(header_end) if layout.titles else None
        sample = [line for line in head if line[0] > header_end and not is_comment(line[1])]
        words = _columns_of_words(sample, layout)
        rows = _rows(chain(head, lines), header_end, header)
        parts = [_parse_block(block, layout, words) for block in blocks(rows)]
    columns = {
        name: np.concatenate([part[i] for part in parts] or [np.empty(0)])
        for i, name in enumerate(layout.names)
    }
    return from_columns(columns, source=layout)


def is_prose(path: Path) -> bool:
    """Says whether a file is text in which no line is a row of points: a README, say."""
    with path.open("rb") as stream:
        try:
            head = islice(_cleaned(numbered_lines(stream)), _HEAD_LINES)
            return not any(separator_of_row(text) for _, text in head)
        except FileFormatError:
            return False


def write(stream: BinaryIO, cloud: PointCloud, suffix: str) -> None:
    fields = scalar_columns(cloud.fields)
    columns = dict(zip(_AXES, cloud.points.T, strict=True)) | fields
    layout = _layout_for(cloud, list(columns), suffix)
    for name, values in fields.items():
        texts = [name, *(np.unique(values) if values.dtype.kind == "U" else ())]
        if values.dtype.kind not in "biufU" or any("\n" in t or "\r" in t for t in texts):
            raise FileFormatError(f"field {name!r} holds something other than numbers or words")

    text = io.TextIOWrapper(stream, "utf-8", newline="")
    writer = csv.writer(text, delimiter=layout.separator, lineterminator="\n")
    if suffix == ".pts":
        writer.writerow([len(cloud)])
    if layout.titles:
        text.write(layout.header_mark)
        writer.writerow(layout.titles)
    for start in range(0, len(cloud), BLOCK_LINES):
        cells = [_format(columns[n][start : start + BLOCK_LINES], layout) for n in layout.names]
        if any(columns[name].dtype.kind == "U" for name in layout.names):
            rows = (map(_quoted_if_needed, row) for row in zip(*cells, strict=True))
        else:
            rows = zip(*cells, strict=True)
        text.writelines(layout.separator.join(row) + "\n" for row in rows)
    text.detach()


def _cleaned(lines: Iterable[Line]) -> Iterator[Line]:
    """Drops the comments at the ends of rows, and a spreadsheet's empty rows."""
    for number, text in lines:
        if ("#" in text or "//" in text) and not is_comment(text):
            text = _TRAILING_COMMENT.sub("", text)
        if text.strip(' \t,;|"'):
            yield number, text


def _rows(lines: Iterable[Line], header_end: int, header: str | None) -> Iterator[Line]:
    """Yields the rows of points, and holds them to the counts that the file states."""
    promise: tuple[int, int] | None = None
    found = 0

    def check() -> None:
        if promise is not None and promise[1] != found:
            raise FileFormatError(
                f"line {promise[0]} promises {promise[1]} points, but {found} follow"
            )

    for number, text in lines:
        if is_comment(text) or text == header:  # Joined files repeat their header.
            continue
        # PTS files have a count before each scan; elsewhere a lone number is a damaged row.
        count = stated_count(text) if promise is not None or found == 0 else None
        if count is not None:
            check()
            promise, found = (number, count), 0
        elif number > header_end:
            found += 1
            yield number, text
    check()


def _columns_of_words(rows: list[Line], layout: Layout) -> set[int]:
    """Finds the fields that hold mostly words. A stray word among numbers is an error."""
    balance = [0] * len(layout.names)
    for _, text in rows:
        for i, cell in enumerate(split(text, layout.separator)[: len(balance)]):
            if cell.lower() not in MISSING:
                balance[i] += -1 if NUMBER.fullmatch(cell) else 1
    return {i for i, name in enumerate(layout.names) if balance[i] > 0 and name not in _AXES}


def _parse_block(block: list[Line], layout: Layout, words: set[int]) -> list[np.ndarray]:
    columns = None if words else _parse_plain_numbers(block, layout)
    if columns is None:
        cells = zip(*(_cells(line, layout) for line in block), strict=True)
        columns = [
            np.array(column) if i in words else _parse_column(column, block, name, layout)
            for i, (name, column) in enumerate(zip(layout.names, cells, strict=True))
        ]
    return [
        column.astype(np.int64) if name not in _AXES and fits(column, np.int64) else column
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
    cells: tuple[str, ...], block: list[Line], name: str, layout: Layout
) -> np.ndarray:
    numbers = []
    for cell, (number, _) in zip(cells, block, strict=True):
        if name not in _AXES and cell.lower() in MISSING:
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


def _layout_for(cloud: PointCloud, names: list[str], suffix: str) -> Layout:
    """Keeps the separator, column order and header of the file that the cloud came from."""
    separator = {".csv": ",", ".tsv": "\t"}.get(suffix, " ")
    source = cloud.source
    if not isinstance(source, Layout):
        source = Layout(separator, names, names if suffix in (".csv", ".tsv") else None)
    elif suffix == ".tsv" or (suffix == ".csv" and source.separator == " "):
        source = replace(source, separator=separator)
    order = [name for name in source.names if name in names]
    order += [name for name in names if name not in order]
    decimal = "." if source.separator == "," else source.decimal
    layout = replace(source, names=order, decimal=decimal)
    if source.titles is not None:
        spelling = dict(zip(source.names, source.titles, strict=True))
        layout.titles = [spelling.get(name, name) for name in order]
    elif order != default_names(len(order), suffix) or len(cloud) == 0:
        # As a comment, the header doesn't stop programs that expect only numbers.
        layout.titles, layout.header_mark = order, "" if suffix == ".csv" else "# "
    return layout


def _format(values: np.ndarray, layout: Layout) -> list[str]:
    if values.dtype.kind == "U":
        return values.tolist()
    if values.dtype.kind != "f":
        return [str(int(value)) for value in values.tolist()]
    # Either way gives the fewest digits that read back the same; `repr` is the faster.
    cells = map(repr, values.tolist()) if values.dtype == np.float64 else values.astype(str)
    return [cell.replace(".", ",") for cell in cells] if layout.decimal == "," else list(cells)


def _quoted_if_needed(cell: str) -> str:
    plain = NUMBER.fullmatch(cell) or re.fullmatch(r"[\w.+-]+", cell)
    return cell if plain else '"' + cell.replace('"', '""') + '"'
