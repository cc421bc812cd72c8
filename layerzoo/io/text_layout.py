"""Works out how a delimited text file is laid out, from its first lines."""

import csv
import re
from dataclasses import dataclass
from itertools import takewhile

from layerzoo.io.cloud import FileFormatError, column_name
from layerzoo.io.lines import Line

AXES = ("x", "y", "z")
# A spreadsheet's error value starts like a comment, but stands for a lost number.
COMMENT = r"(?:#(?!N/A|#*[,;\t]\s*[-+]?\d|[A-ZÀ-Ý/0¡¿]+[!?])|//|%)"
MISSING = frozenset({"", "na", "n/a", "#n/a", "null", "none"})
NUMBER = re.compile(
    r"[-+−]?(([0-9]+(\.[0-9]*|,[0-9]+)?|[.,][0-9]+)(e[-+−]?[0-9]+)?|nan|inf|infinity)",
    re.IGNORECASE,
)

_COMMENT_LINE = re.compile(rf"\s*{COMMENT}")
_MOST_TITLES = 20
_SEPARATORS = (";", "|", ",", "\t", " ")
_UNIT = re.compile(r"\s*[(\[].*[)\]]$")
_HEADER_LABEL = re.compile(r"^ *([a-z ]+: |(fields|columns):? )", re.IGNORECASE)
_UNIT_NAME = r"(?:[mck]?m|ft|feet|met(?:er|re)s?|deg|degrees|°)"
_UNIT_SUFFIX = re.compile(rf"(?: in |[ _./]+){_UNIT_NAME}$")
_UNIT_CELL = re.compile(rf"{_UNIT_NAME}|[(\[].*[)\]]|-", re.IGNORECASE)
_AXIS = re.compile(
    r"(?:(?:p|pos|position|point|coord|coordinate)[ _.]?)?([xyz])(?:[ _-]?coord(?:inate)?)?"
)
_AXIS_ALIASES = {
    "x": ("easting", "east", "longitude", "lon", "points:0"),
    "y": ("northing", "north", "latitude", "lat", "points:1"),
    "z": ("elevation", "elev", "altitude", "alt", "height", "up", "points:2"),
}
_PTS_FIELDS = {4: ["intensity"], 7: ["intensity", "red", "green", "blue"]}


@dataclass
class Layout:
    """
    Attributes:
        separator: one character; a space stands for any run of white space.
        names: of every column, in lower case; x, y and z are among them.
        titles: the header's own spelling of the names, or None without a header.
        header_mark: the comment mark that the header line starts with, if any.
        decimal: the decimal mark, known once a number with a fraction has been read.
    """

    separator: str
    names: list[str]
    titles: list[str] | None = None
    header_mark: str = ""
    decimal: str | None = None


def split(text: str, separator: str) -> list[str]:
    if '"' in text:
        text = text.replace("\t", " ").strip() if separator == " " else text
        try:
            cells = next(csv.reader([text], delimiter=separator, skipinitialspace=True))
        except csv.Error:
            cells = [text]
    else:
        cells = text.split(None if separator == " " else separator)
    return [cell.strip() for cell in cells]


def default_names(width: int, suffix: str) -> list[str]:
    """The names of the columns of a file without a header."""
    if suffix == ".pts" and width in _PTS_FIELDS:
        return ["x", "y", "z", *_PTS_FIELDS[width]]
    return ["x", "y", "z", *(column_name(i) for i in range(3, width))]


def is_comment(text: str) -> bool:
    return _COMMENT_LINE.match(text) is not None


def stated_count(text: str) -> int | None:
    """Returns the number on a line that holds nothing but a count of points."""
    text = text.rstrip(" \t;,|").strip()
    return int(text) if text.isdecimal() else None


def detect(head: list[Line], suffix: str) -> tuple[Layout, int]:
    """Returns the layout, and the number of the last line that belongs to the titles and header."""
    preamble = list(takewhile(lambda line: not separator_of_row(line[1]), head))
    rows = [line for line in head[len(preamble) :] if not is_comment(line[1])]
    # A title can look like a row ("Scan 3 2024 05"), but then a header follows it.
    worded = list(takewhile(lambda line: not _looks_numeric(line[1]), rows))
    titles = [line for line in preamble if not is_comment(line[1])]
    if not _find_header(titles, None) and _find_header(worded[1:_MOST_TITLES], None):
        return detect(head[len(preamble) + 1 :], suffix)
    separator = separator_of_row(rows[0][1]) if rows else None
    width = _width(rows, separator) if separator else 0

    header = _find_header(preamble, separator, width)
    if header is not None:
        layout, end = header
        below = next((line for line in titles if line[0] > end), None)
        return layout, below[0] if below and _is_units_row(below[1], layout) else end
    if separator is None:
        number, text = next((line for line in head if not is_comment(line[1])), (0, ""))
        found = f"; line {number} is {text[:60]!r}" if number else ""
        raise FileFormatError(f"no line starts with three numbers for x, y and z{found}")

    titles = [line for line in titles if stated_count(line[1]) is None]
    for line in titles:
        _check_title(line, separator, width)
    return Layout(separator, default_names(width, suffix)), titles[-1][0] if titles else 0


def _looks_numeric(text: str) -> bool:
    return NUMBER.match(text.lstrip('\t"')) is not None


def separator_of_row(text: str) -> str | None:
    """Returns the separator that makes a row of points of the line, if one does."""
    if is_comment(text):
        return None
    for separator in _SEPARATORS:
        cells = split(text, separator)
        numbers = [NUMBER.fullmatch(cell) is not None for cell in cells]
        if separator == "," and any(re.fullmatch(r"\d+\s+[-+]?\d+", cell) for cell in cells):
            continue  # These are decimal commas: "1,5 2,5 3,5".
        if separator == "\t" and "" in cells[:3] and cells.count("") >= 2:
            continue  # These tabs align columns.
        if sum(numbers) >= 3 and (separator != " " or sum(numbers) * 2 >= len(cells)):
            return separator
    return None


def trimmed(cells: list[str]) -> list[str]:
    while cells and not cells[-1]:
        cells = cells[:-1]
    return cells


def _width(rows: list[Line], separator: str) -> int:
    """Counts the columns, leaving out those at the right that are empty throughout."""
    first, *others = (split(text, separator) for _, text in rows)
    return max(len(trimmed(cells)) for cells in [first, *others] if len(cells) == len(first))


def _find_header(
    lines: list[Line], separator: str | None, width: int = 0
) -> tuple[Layout, int] | None:
    """Finds the last of the lines that names the columns x, y and z."""
    for number, text in reversed(lines):
        bare = text.strip(" ").lstrip("#/%")
        mark = text[: len(text) - len(bare)]
        bare = _HEADER_LABEL.sub(" ", bare)
        candidates = []
        for candidate in sorted(_SEPARATORS, key=lambda other: other != separator):
            titles = trimmed(split(bare, candidate))
            if candidate == " ":  # A unit belongs to the name before it.
                titles = [t for t in titles if not _UNIT.fullmatch(t)]
            if len(_axes(titles)) == 3:
                candidates.append((candidate, titles))
        fitting = [pair for pair in candidates if len(pair[1]) == width]
        if not candidates:
            continue
        candidate, titles = (fitting or candidates)[0]
        if mark and width and not fitting and _is_remark(titles, width):
            continue
        spacer = " " * (mark != "" and bare.startswith(" "))
        return Layout(separator or candidate, _names(titles, number), titles, mark + spacer), number
    return None


def _is_remark(words: list[str], width: int) -> bool:
    """A comment that doesn't fit the rows is prose, unless it contradicts the usual order."""
    places = list(_axes(words).values())
    if len(words) > width:
        return places == sorted(places) or max(places) >= width
    return places == [0, 1, 2]


def _is_units_row(text: str, layout: Layout) -> bool:
    cells = dict(zip(layout.names, split(text, layout.separator), strict=False))
    units = all(_UNIT_CELL.fullmatch(cells.get(axis, "")) for axis in "xyz")
    return units and not any(map(NUMBER.fullmatch, cells.values()))


def _axes(titles: list[str]) -> dict[str, int]:
    """Maps each axis that the titles name to its column."""
    bare = [_UNIT_SUFFIX.sub("", _UNIT.sub("", title.lower().strip("' "))) for title in titles]
    spelt = [match[1] if (match := _AXIS.fullmatch(title)) else None for title in bare]
    axes = {}
    for axis, aliases in _AXIS_ALIASES.items():
        found = [i for i, title in enumerate(bare) if title == axis]
        found += [i for i, letter in enumerate(spelt) if letter == axis]
        found += [bare.index(alias) for alias in aliases if alias in bare]
        if found:
            axes[axis] = found[0]
    return axes


def _names(titles: list[str], number: int) -> list[str]:
    names = [title.lower() or column_name(i) for i, title in enumerate(titles)]
    for axis, column in _axes(titles).items():
        names[column] = axis
    for name in names:
        if names.count(name) > 1:
            raise FileFormatError(f"line {number}: two columns are named {name!r}")
    return names


def _check_title(line: Line, separator: str, width: int) -> None:
    """Refuses to skip a line that may be a damaged row, or a header that says something else."""
    number, text = line
    cells = trimmed(split(text, separator))
    numbers = sum(NUMBER.fullmatch(cell) is not None for cell in cells)
    if numbers >= 2 and (len(cells) == width or 2 * numbers > len(cells)):
        raise FileFormatError(
            f"line {number}: {text[:60]!r} is no row of {width} numbers; "
            "repair it, or put # before it if it is a title"
        )
    if len(cells) != width:
        return
    # Names such as V1, V2, V3 say no more than their places do.
    placeholders = width == 3 and cells == [f"{cells[0][:-1]}{i}" for i in "123"]
    if separator == " ":
        is_header = bool(_axes(cells)) or sum(len(cell) == 1 for cell in cells) >= 3
    else:
        is_header = bool(_axes(cells)) or width > 3 or not (numbers or placeholders)
    if is_header:
        raise FileFormatError(
            f"line {number}: can't tell which of {cells} are the coordinates; "
            "name them x, y and z, or put # before the line if it is a title"
        )
