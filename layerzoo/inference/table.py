"""predictions.csv, which several runs may add to and a spreadsheet may save in between."""

import csv
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import StringIO
from pathlib import Path

from filelock import FileLock

from layerzoo.atomic import atomic_write, remove_leftovers
from layerzoo.errors import UserError
from layerzoo.inference.batch import printable
from layerzoo.text import KEEP_BYTES, text_and_encoding

_COLUMNS = ["file", "class", "confidence"]
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")
_Rows = list[list[str]]


class Table:
    """New rows follow the table's own separator and order of columns. A user's cells stay."""

    def __init__(self, path: Path) -> None:
        self.path, self.lock = path, path.with_name(f".{path.name}.lock")
        self._separator, self._header = ",", _COLUMNS
        self._files: set[bytes] = set()

    def __contains__(self, file: Path) -> bool:
        """Whether it had a row at the latest `tidy`."""
        return _as_text(printable(str(file))).encode() in self._files

    def add(self, file: Path, name: str, confidence: float) -> None:
        """Saves the row at once, so a kill loses none."""
        values = _as_text(printable(str(file))), _as_text(name), f"{confidence:.4f}"
        cells = dict(zip(_COLUMNS, values, strict=True))
        row = [cells.get(column, "") for column in self._header]
        with self._locked(), self.path.open("ab", buffering=0) as stream:
            end = stream.tell()
            data = self._encoded([row] if end else [self._header, row])
            try:
                while data:
                    data = data[stream.write(data) :]
            except OSError:
                stream.truncate(end)  # Half a row would spoil the table.
                raise

    def tidy(self) -> None:
        """Leaves one row a file, with its latest answer, and the table fit for `add`'s UTF-8."""
        with self._locked():
            remove_leftovers([self.path])
            if self.path.exists():
                text, found = text_and_encoding(self.path, KEEP_BYTES)
                # A spreadsheet saves its user's words in any code page, beside our rows in UTF-8.
                encoding = "utf-8" if found.startswith("utf") else found
                body = text.removeprefix(BOM_UTF8.decode(encoding))
                mark = b"" if body == text else BOM_UTF8  # by which a spreadsheet knows UTF-8
                rows = self._merged(*self._parsed(body), encoding)
                data = mark + self._encoded(rows, encoding) if rows else b""
                if data != self.path.read_bytes():
                    with atomic_write(self.path) as stream:
                        stream.write(data)

    def _parsed(self, text: str) -> tuple[_Rows, _Rows]:
        """The rows down to the header, and those below it."""
        for separator in ",;\t":
            with suppress(csv.Error):
                rows = list(csv.reader(StringIO(text), delimiter=separator))
                for end, row in enumerate(rows, start=1):
                    header = [cell.strip().lower() for cell in row]
                    if all(header.count(column) == 1 for column in _COLUMNS):
                        self._separator, self._header = separator, header
                        return rows[:end], rows[end:]
        if text.strip():
            raise UserError(
                f"{self.path} is not as layerzoo wrote it: no row names the columns "
                f"{', '.join(_COLUMNS)}. Move it away, or choose another --out."
            )
        return [], []

    def _merged(self, heading: _Rows, body: _Rows, encoding: str) -> _Rows:
        file, *answer = map(self._header.index, _COLUMNS)
        rows, row_of = list(heading), dict[bytes, list[str]]()
        for row in body:
            first = row
            if len(row) > max(file, *answer) and row[file] and row[answer[0]]:
                # A spreadsheet has either kept the bytes of the name or recoded them.
                name = _as_text(row[file])
                for spelling in (encoding, "utf-8"):
                    first = row_of.setdefault(name.encode(spelling, KEEP_BYTES), first)
                for column in answer:
                    first[column] = row[column]
                row[file], row[answer[0]] = name, _as_text(row[answer[0]])
            if "".join(row).strip() and (first is row or _has_own_cells(row, [file, *answer])):
                rows.append(row)
        self._files = set(row_of)
        return rows

    def _encoded(self, rows: _Rows, encoding: str = "utf-8") -> bytes:
        text = StringIO()
        csv.writer(text, delimiter=self._separator).writerows(rows)
        return text.getvalue().encode(encoding, KEEP_BYTES)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            with FileLock(self.lock):
                yield
        except OSError as error:
            raise UserError(f"Can't write {self.path}: {error.strerror}.") from error


def _has_own_cells(row: list[str], ours: list[int]) -> bool:
    return any(cell for column, cell in enumerate(row) if column not in ours)


def _as_text(cell: str) -> str:
    """Keeps a spreadsheet from running the cell as a formula."""
    return f"'{cell}" if cell.lstrip(" ").startswith(_FORMULA_STARTS) else cell
