"""Copies delimited text with some cells set, and every other character as it was."""

from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from layerzoo.io.cloud import FileFormatError
from layerzoo.io.lines import PADDING, blocks
from layerzoo.io.streaming import Copy, Feed, Samples
from layerzoo.io.text.cells import edited, quoted_if_needed, row_cells
from layerzoo.io.text.layout import Layout, default_names
from layerzoo.io.text.reading import Table
from layerzoo.io.text.rows import records
from layerzoo.io.text.writing import as_cells, titles_row
from layerzoo.text import KEEP_BYTES


def copy(path: Path, suffix: str, samples: Samples) -> Copy | None:
    if suffix != path.suffix.lower():
        return None
    table = Table(path)
    layout = table.layout
    added = [name for name in samples if name.lower() not in layout.names]
    _check_names(added, layout)
    if any(values.dtype.kind == "f" for values in samples.values()):
        for _ in table.blocks(1000):  # Until a number shows the decimal mark.
            if layout.decimal:
                break

    names = [*layout.names, *added]
    notes, new_header = [], ""
    if added and layout.header is None and names != default_names(len(names), suffix):
        # As a comment, the header doesn't stop programs that expect only numbers.
        new_header = ("" if suffix == ".csv" else "# ") + titles_row(names, layout.separator)
        notes.append(f"it gets a header line, to name {' and '.join(added)}")

    def run(stream: BinaryIO, feed: Feed) -> None:
        rows = _edited_rows(table, feed)
        for text in _text(path, rows, _edited_header(layout, added), new_header):
            stream.write(text.encode(layout.encoding, KEEP_BYTES))

    return Copy(run, notes)


def _check_names(added: list[str], layout: Layout) -> None:
    for name in added:
        if name.lower() in (title.lower() for title in layout.titles or ()):
            raise FileFormatError(f"{name!r} is the title of a coordinate; use another name")
        if name.encode(layout.encoding, "replace").decode(layout.encoding) != name:
            raise FileFormatError(
                f"the file's encoding, {layout.encoding}, can't spell {name!r}; "
                "use another name, or save the file as UTF-8"
            )


def _edited_header(layout: Layout, added: list[str]) -> tuple[int, str, str]:
    """The header's line number, and its text before and after."""
    if layout.header is None or layout.titles is None or not added:
        return 0, "", ""
    (number, text), separator = layout.header
    if separator != " ":
        titles = [titles_row([name], separator) for name in added]
        return number, text, edited(text, separator, len(layout.names), {}, titles)
    if any(" " in title for title in layout.titles):  # There a small letter goes on with a name.
        added = [name.capitalize() for name in added]
    return number, text, f"{text} {titles_row(added, ' ')}"


def _edited_rows(table: Table, feed: Feed) -> Iterator[tuple[int, str, str]]:
    layout, width = table.layout, len(table.layout.names)
    for block in blocks(table.rows()):
        changed, added = {}, []
        for name, values in feed.take(len(block)).items():
            cells = as_cells(values.data, layout.decimal)
            if layout.decimal == layout.separator:
                cells = list(map(quoted_if_needed, cells))
            for row in np.flatnonzero(np.ma.getmaskarray(values)).tolist():
                cells[row] = ""
            if name.lower() in layout.names:
                changed[layout.names.index(name.lower())] = cells
            else:
                added.append(cells)
        for row, (number, text) in enumerate(block):
            separator, _ = row_cells(number, text, layout.separator, width)
            given = {place: cells[row] for place, cells in changed.items() if cells[row]}
            more = [cells[row] or "nan" for cells in added]
            yield (
                number,
                text,
                edited(text, separator, width, given, more) if given or more else text,
            )


def _text(
    path: Path, rows: Iterator[tuple[int, str, str]], header: tuple[int, str, str], new_header: str
) -> Iterator[str]:
    """Yields the file's records, each with its edit."""
    row, header_line, newline = next(rows, None), None, "\n"
    for number, text in records(path):
        if new_header:
            newline = text[len(text.rstrip("\r\n")) :] or newline
        if row is not None and number == row[0]:
            text = text.replace(row[1], row[2], 1)
            row = next(rows, None)
            if new_header:
                mark = "\ufeff" * text.startswith("\ufeff")
                text, new_header = mark + new_header + newline + text[len(mark) :], ""
        elif number == header[0] or text.strip(PADDING) == header_line:  # Joined files repeat it.
            header_line = text.strip(PADDING)
            text = text.replace(header[1], header[2], 1)
        yield text
