"""`layerzoo predict` with a classifier: one table for all files."""

import csv
from io import StringIO
from pathlib import Path

from layerzoo import io
from layerzoo.errors import UserError
from layerzoo.inference.batch import Input, for_each, prepare_output, printable
from layerzoo.inference.predictor import Classified, Predictor
from layerzoo.storage import write_atomically
from layerzoo.text import read_text

_HEADER = ["file", "class", "confidence"]
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def classify_files(
    predictor: Predictor, inputs: list[Input], out: Path, skip_existing: bool
) -> int:
    """Write `out`/predictions.csv. Returns how many files failed."""
    table = out / "predictions.csv"
    prepare_output(out, [table], inputs)
    rows = _read_rows(table) if skip_existing and table.exists() else {}

    def classify(item: Input) -> str:
        file = _as_text(printable(str(item.path)))
        if file in rows:
            return "already done"
        result = predictor(io.read(item.path))
        assert isinstance(result, Classified)
        rows[file] = [file, _as_text(result.name), f"{result.confidence:.4f}"]
        return f"{result.name} ({result.confidence:.1%})"

    try:
        return for_each(inputs, classify)
    finally:  # After an interruption, --skip-existing goes on from here.
        if rows:
            text = StringIO()
            csv.writer(text).writerows([_HEADER, *rows.values()])
            write_atomically(table, text.getvalue().encode())
            print(f"Saved in {table}")


def _as_text(cell: str) -> str:
    """Keeps a spreadsheet from running the cell as a formula."""
    return f"'{cell}" if cell.lstrip(" ").startswith(_FORMULA_STARTS) else cell


def _read_rows(table: Path) -> dict[str, list[str]]:
    try:
        rows = [row for row in csv.reader(StringIO(read_text(table))) if any(row)]
    except csv.Error:
        rows = []
    if rows[:1] != [_HEADER] or any(len(row) != len(_HEADER) for row in rows):
        raise UserError(
            f"{table} is not as layerzoo wrote it, with the columns {','.join(_HEADER)}. "
            "Move it away, or choose another --out."
        )
    return {row[0]: row for row in rows[1:]}
