"""`layerzoo predict` with a classifier: one table for all files."""

import csv
from collections.abc import Iterator
from contextlib import closing, contextmanager
from io import StringIO
from pathlib import Path

from filelock import FileLock

from layerzoo import io
from layerzoo.errors import UserError
from layerzoo.inference.batch import Input, about_input, prepare_output, printable
from layerzoo.inference.events import Advanced, Failed, Finished, Tell
from layerzoo.inference.overlap import one_ahead
from layerzoo.inference.predictor import Classified, Predictor
from layerzoo.io.atomic import atomic_write, remove_leftovers
from layerzoo.text import read_text

_HEADER = ["file", "class", "confidence"]
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


class ClassifyFiles:
    """Adds each row to `out`/predictions.csv at once, so a kill loses none.

    The rows of earlier runs stay, and runs may share the table. A file's last row counts.
    """

    def __init__(self, inputs: list[Input], out: Path, skip_existing: bool) -> None:
        self._table, self._lock = out / "predictions.csv", out / ".predictions.csv.lock"
        self._skip_existing = skip_existing
        prepare_output(out, [self._table, self._lock], inputs)

    def pending(self, share: list[Input], tell: Tell) -> list[Input]:
        """Reports the files that need no work, and returns the others."""
        rows, pending = self._tidy(), []
        for item in share:
            if self._skip_existing and _cell(item) in rows:
                tell(Finished(item, "already done"))
            else:
                pending.append(item)
        return pending

    def run(self, predictor: Predictor, share: list[Input], tell: Tell) -> None:
        with closing(one_ahead(lambda item: io.read(item.path), share)) as files:
            for item, reading in files:
                try:
                    with about_input(item):
                        result = predictor(cloud := reading.result())
                except UserError as error:
                    tell(Failed(item, str(error)))
                    continue
                assert isinstance(result, Classified)
                self._append([_cell(item), _as_text(result.name), f"{result.confidence:.4f}"])
                tell(Advanced(item, 1, len(cloud)))
                tell(Finished(item, f"{result.name} ({result.confidence:.1%})"))

    def finish(self) -> str | None:
        return f"Saved in {self._table}" if self._tidy() else None

    def _append(self, row: list[str]) -> None:
        with self._locked(), self._table.open("ab", buffering=0) as stream:
            end = stream.tell()
            data = _encoded([row] if end else [_HEADER, row])
            try:
                while data:
                    data = data[stream.write(data) :]
            except OSError:
                stream.truncate(end)  # Half a row would spoil the table.
                raise

    def _tidy(self) -> dict[str, list[str]]:
        """The rows by file. Saves them in our own form, in case a spreadsheet has saved them."""
        with self._locked():
            remove_leftovers([self._table])
            rows = _read_rows(self._table) if self._table.exists() else {}
            data = _encoded([_HEADER, *rows.values()])
            if self._table.exists() and self._table.read_bytes() != data:
                with atomic_write(self._table) as stream:
                    stream.write(data)
        return rows

    @contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            with FileLock(self._lock):
                yield
        except OSError as error:
            raise UserError(f"Can't write {self._table}: {error.strerror}.") from error


def _cell(item: Input) -> str:
    return _as_text(printable(str(item.path)))


def _as_text(cell: str) -> str:
    """Keeps a spreadsheet from running the cell as a formula."""
    return f"'{cell}" if cell.lstrip(" ").startswith(_FORMULA_STARTS) else cell


def _encoded(rows: list[list[str]]) -> bytes:
    text = StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode()


def _read_rows(table: Path) -> dict[str, list[str]]:
    try:
        rows = [row for row in csv.reader(StringIO(read_text(table))) if any(row)]
    except csv.Error:
        rows = [[]]
    if rows[:1] not in ([], [_HEADER]) or any(len(row) != len(_HEADER) for row in rows):
        raise UserError(
            f"{table} is not as layerzoo wrote it, with the columns {','.join(_HEADER)} and "
            "commas between them. Move it away, or choose another --out."
        )
    cells = [[_as_text(file), _as_text(name), confidence] for file, name, confidence in rows[1:]]
    return {row[0]: row for row in cells}
