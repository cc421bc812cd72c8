"""Refuses delimited text whose rows parse, but may mean something else."""

import re
from collections.abc import Iterable

import numpy as np

from layerzoo.io.cloud import FileFormatError
from layerzoo.io.lines import Line, load_table
from layerzoo.io.text.cells import NUMBER, is_comment, split, trimmed
from layerzoo.io.text.layout import AXES, Layout, stated_count


def refuse_ambiguous(body: list[Line], layout: Layout, words: set[int]) -> None:
    """Takes the first lines below the header, and the columns that may hold words."""
    rows = [line for line in body if not is_comment(line[1]) and stated_count(line[1]) is None]
    _check_commented_rows(body, layout, words)
    _check_thousands(rows, layout)
    if rows and layout.titles is None:
        _check_commas(rows, layout.separator)
        _check_numbering(rows, layout.separator)


def _check_commas(rows: list[Line], separator: str) -> None:
    """Refuses rows such as "1,05,2,50,3,00" and "1,5, 2,5, 3,5", whose commas do two jobs."""
    if separator != "," or any("." in text or '"' in text for _, text in rows):
        return
    for number, text in rows:
        cells = split(text, ",")
        padded = len(cells) >= 6 and any(re.fullmatch(r"0\d+", cell) for cell in cells[1:6:2])
        if padded or re.match(r"([-+]?\d+,\d+,\s+){2}", text):
            raise FileFormatError(
                f"line {number}: commas seem to be both separator and decimal mark in "
                f"{text[:60]!r}; save the file with semicolons, or give it a header"
            )


def _check_thousands(rows: list[Line], layout: Layout) -> None:
    """Refuses coordinates such as 95 and 1,234, if no other tells what the comma is."""
    if layout.separator not in ",\t":
        return
    cells = [
        (number, cell)
        for number, text in rows
        for name, cell in zip(layout.names, split(text, layout.separator), strict=False)
        if name in AXES
    ]
    grouped = [(number, cell) for number, cell in cells if "," in cell]
    whole = all(re.fullmatch(r"-?(0|[1-9]\d{0,2}(,\d{3})?)", cell) for _, cell in cells)
    if whole and 0 < len(grouped) < len(cells):
        raise FileFormatError(
            f"line {grouped[0][0]}: the comma in {grouped[0][1]!r} may mark decimals or thousands; "
            "use decimal points, and no thousands separators"
        )


def _check_numbering(rows: list[Line], separator: str) -> None:
    """Refuses a first row or column that seems to number or time the others."""
    table = [trimmed(split(text, separator)) for _, text in rows]

    def has_fractions(cells: Iterable[str]) -> bool:
        return any("." in cell or "," in cell for cell in cells)

    first, *others = table
    counts_columns = separator != " " and first == [str(i) for i in range(len(first))]
    if counts_columns and others and all(map(has_fractions, others)):
        raise FileFormatError(
            f"line {rows[0][0]}: {rows[0][1][:60]!r} may be a point or the columns' numbers; "
            "give the file a header that names x, y and z"
        )
    columns = list(zip(*table, strict=False))
    if len(columns) < 4:
        return
    if len(table) >= 3 and all(map(str.isdecimal, columns[0])):
        distinct = len(set(columns[0])) >= 0.9 * len(table)
        if distinct and all(map(has_fractions, columns[1:4])):
            raise _first_column(rows, "the points' numbers", "id")
    numbers = load_table([" ".join(cells[:4]).replace(",", ".") for cells in table])
    if numbers is None or numbers.shape[1] != 4 or not np.isfinite(numbers).all():
        return
    if _is_time(numbers[:, 0], numbers[:, 1:]):
        raise _first_column(rows, "a time", "time")


def _is_time(first: np.ndarray, others: np.ndarray) -> bool:
    """Says whether a column is more like a clock than like the x that goes with the next ones."""
    steps, reach = np.diff(first), np.abs(others).max()
    if first.min() >= max(1e8, 10 * reach):  # Since 1970 or 1980; no map in metres is as wide.
        return True
    if len(first) < 3 or (steps < 0).any() or not steps.any():
        return False
    # Seconds of the GPS week or of the day: before local coordinates, or before a map's.
    before_local = first.min() >= max(1e4, 100 * reach)
    east, north, up = np.abs(others).T
    on_globe = 6.35e6 < np.linalg.norm([first[0], east[0], north[0]]) < 6.39e6
    before_map = first.max() <= 604_800 and min(east.min(), north.min()) >= 1e5 > 10 * up.max()
    # A clock that ticks evenly, while the next column is neither a grid's nor a line's.
    ticks = len(first) >= 8 and _is_even(steps) and not _is_even(np.diff(others[:, 0]))
    in_fractions = (others != np.round(others)).any(axis=0).all()
    return before_local or (before_map and not on_globe) or (ticks and in_fractions)


def _is_even(steps: np.ndarray) -> bool:
    return np.allclose(steps, steps[0], rtol=1e-3)


def _first_column(rows: list[Line], meaning: str, name: str) -> FileFormatError:
    return FileFormatError(
        f"line {rows[0][0]}: the first column may be x or {meaning}; "
        f"give the file a header that names the columns, such as: {name} x y z"
    )


def _check_commented_rows(body: list[Line], layout: Layout, words: set[int]) -> None:
    """Refuses to skip "#12,1,2,3" where the first column holds names, which may start so."""
    for number, text in body if 0 in words else ():
        cells = split(text, layout.separator)
        glued = is_comment(text) and not text.lstrip("#/%")[:1].isspace()
        if glued and len(cells) == len(layout.names):
            row = dict(zip(layout.names, cells, strict=True))
            if all(NUMBER.fullmatch(row[axis]) for axis in AXES):
                raise FileFormatError(
                    f"line {number}: {text[:60]!r} may be a comment or a row; put a space after "
                    "the mark if it is a comment, or quotes around the first cell if it is a row"
                )
