"""The cells of one row of delimited text, and what they may hold."""

import csv
import re
from collections.abc import Mapping, Sequence

from layerzoo.io.cloud import FileFormatError

SEPARATORS = (";", "|", ",", "\t", " ")
# A spreadsheet's error value starts like a comment, but stands for a lost number.
COMMENT = r"(?:#(?!N/A|#*[,;\t]\s*[-+]?\d|[A-ZÀ-Ý/0¡¿]+[!?])|//|%)"
SPREADSHEET_ERROR = re.compile(r"#(#*|[A-ZÀ-Ý/0¡¿]+[!?])")
MISSING = frozenset({"", "na", "n/a", "#n/a", "null", "none"})
# These stand for a gap among numbers, but are words among words.
UNLABELLED = frozenset(
    {"-", "--", "---", "–", "—", ".", "?", "??", "???", "<na>", "n.a.", "#nv", "#n/d", "\\n", "nil"}
    | {"(blank)", "missing", "nodata", "no data", "no label", "ignore", "void", "undefined"}
    | {"unknown", "unlabeled", "unlabelled", "unclassified", "unassigned"}
)
# As R and the C libraries of Windows print NaN.
OTHER_NAN = r"na(?![a-z])|nan\([a-z]*\)|1[.,]#(?:qnan|snan|ind)0*"
NUMBER = re.compile(
    rf"[-+−]?(([0-9]+(\.[0-9]*|,[0-9]+)?|[.,][0-9]+)(e[-+−]?[0-9]+)?|nan|inf|infinity|{OTHER_NAN})",
    re.IGNORECASE,
)

_CANDIDATES = {" ": " \t", "\t": "\t "}
_COMMENT_LINE = re.compile(rf"[\s\ufeff]*{COMMENT}")
_OPEN_QUOTE = re.compile(r'(?:^|[,;|\s\ufeff])"[^"]*(?:""[^"]*)*$')
# A cell as it is spelt, with the separator before it.
_SPELT = {s: re.compile(rf'[{s}] *(?:"[^"]*")*[^{s}]*') for s in SEPARATORS}
_SPELT[" "] = re.compile(r'\s+(?:(?:"[^"]*")+\S*|\S+)|\s+')


def split(text: str, separator: str) -> list[str]:
    if '"' in text:
        text = text.replace("\t", " ").strip() if separator == " " else text
        try:
            cells = next(csv.reader([text], delimiter=separator, skipinitialspace=True))
        except csv.Error:
            cells = [text]
    else:
        cells = text.split(None if separator == " " else separator)
    return list(map(str.strip, cells))


def is_comment(text: str) -> bool:
    return _COMMENT_LINE.match(text) is not None


def separator_of_row(text: str) -> str | None:
    """Returns the separator that makes a row of points of the line, if one does."""
    if is_comment(text):
        return None
    for separator in SEPARATORS:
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


def ends_in_quotes(text: str) -> bool:
    """Says whether a quoted cell is still open at the end of the line."""
    return text.count('"') % 2 == 1 and _OPEN_QUOTE.search(text) is not None


def row_cells(number: int, text: str, separator: str, width: int) -> tuple[str, list[str]]:
    """A row's own separator, since typed files mix tabs and spaces, and its `width` cells."""
    for candidate in _CANDIDATES.get(separator, separator):
        cells = split(text, candidate)
        if len(cells) >= width and not any(cells[width:]):
            return candidate, cells[:width]
    cause = ""
    if text.count('"') % 2:
        cause = "; a quote isn't closed, or a line break in its cell is followed by numbers"
    elif len(text) > csv.field_size_limit() and '"' in text:
        cause = (
            f"; the limit for a cell in a row with quotes is {csv.field_size_limit():,} characters"
        )
    raise FileFormatError(
        f"line {number}: expected {width} columns, "
        f"found {len(split(text, separator))} in {text[:60]!r}{cause}"
    )


def edited(
    text: str, separator: str, width: int, changed: Mapping[int, str], added: Sequence[str]
) -> str:
    """The row with some cells changed and others added after `width`, and all else as spelt."""
    if '"' in text and ends_in_quotes(text):
        text += '"'
    cells = _SPELT[separator].findall(separator + text)
    for place, value in changed.items():
        gap, cell = cells[place][0], cells[place][1:]
        old = cell.strip()
        quoted = old.startswith('"') and not value.startswith('"')
        cells[place] = gap + cell.replace(old, f'"{value}"' if quoted else value, 1)
    gap = "\t" if separator == " " and " " not in text else separator
    cells[width:width] = [gap + value for value in added]
    return "".join(cells)[1:]


def thousands_hint(text: str) -> str:
    grouped = re.search(r"\d[ ,.'\xa0\u202f]\d{3}[.,]", text)
    return "; remove the thousands separators" if grouped else ""


def quoted_if_needed(cell: str) -> str:
    plain = re.fullmatch(r"[\w.+-]+", cell)
    return cell if plain else '"' + cell.replace('"', '""') + '"'
