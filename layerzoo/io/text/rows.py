"""Finds the rows of points among the lines of delimited text."""

import re
from collections.abc import Container, Iterable, Iterator
from pathlib import Path

from layerzoo.io.cloud import FileFormatError
from layerzoo.io.lines import LONGEST_LINE, PADDING, Line, raw_lines, stripped
from layerzoo.io.text.cells import COMMENT, ends_in_quotes, is_comment, separator_of_row, split
from layerzoo.io.text.layout import Layout, names_axes, stated_count

_TRAILING_COMMENT = re.compile(rf'(?<!\s)(\s*)\s{COMMENT}(?<!%)(?=[^"]*$)')


def records(path: Path) -> Iterator[Line]:
    """Yields the whole text line by line, but the lines of a quoted cell as one."""
    held: list[Line] = []
    length = 0
    for number, text in raw_lines(path):
        if held and _is_new_row(text, held[0][1]):
            yield from held  # The quote was a stray one, or a ditto mark.
            held = []
        if held:
            held.append((number, text))
            length += len(text)
            if text.count('"') % 2:
                joined = "".join(line for _, line in held)
                yield from [(held[0][0], joined)] if _is_row(joined) else held
                held = []
            elif length > LONGEST_LINE:
                raise FileFormatError(
                    f"line {held[0][0]}: a quote isn't closed within the limit of "
                    f"{LONGEST_LINE:,} characters"
                )
        elif '"' in text and ends_in_quotes(text) and not is_comment(text):
            held, length = [(number, text)], len(text)
        else:
            yield number, text
    yield from held


def _is_row(text: str) -> bool:
    """Of points, or of their titles."""
    text = text.strip(PADDING)
    return separator_of_row(text) is not None or names_axes(text)


def _is_new_row(text: str, opening: str) -> bool:
    """Says whether a line is a row of its own, rather than more of the cell in `opening`."""
    if text.count('"') % 2 == 0:
        return separator_of_row(text.strip()) is not None or (
            _is_row(text) and not _is_row(opening)
        )
    if not _is_row(text.partition('"')[0]):
        return False
    return ends_in_quotes(text.strip()) or not _is_row(opening)


def cleaned(
    lines: Iterable[Line], separator: str = " ", spared: Container[int] = ()
) -> Iterator[Line]:
    """Drops a spreadsheet's empty rows, and comments that start in no column of `spared`."""
    for number, text in stripped(lines):
        if ("#" in text or "//" in text) and not is_comment(text):
            for mark in _TRAILING_COMMENT.finditer(text):
                if len(split(text[: mark.end()], separator)) - 1 not in spared:
                    # Tabs before it may be empty cells.
                    text = text[: mark.end(1)].rstrip(" " if separator == "\t" else None)
                    break
        if text.strip(' \t,;|"'):
            yield number, text


def point_rows(lines: Iterable[Line], layout: Layout, header_end: int) -> Iterator[Line]:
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
