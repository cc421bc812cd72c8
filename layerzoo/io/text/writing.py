"""Writes delimited text, laid out like the file that the cloud came from."""

import csv
import io
from collections.abc import Iterable
from dataclasses import replace
from typing import BinaryIO

import numpy as np

from layerzoo.io.cloud import FileFormatError, PointCloud, is_words, scalar_columns
from layerzoo.io.lines import BLOCK_LINES
from layerzoo.io.text.cells import quoted_if_needed, separator_of_row
from layerzoo.io.text.layout import AXES, Layout, default_names
from layerzoo.text import KEEP_BYTES


def write(stream: BinaryIO, cloud: PointCloud, suffix: str) -> None:
    fields = scalar_columns(cloud.fields)
    columns = dict(zip(AXES, cloud.points.T, strict=True)) | fields
    layout = _layout_for(cloud, list(columns), suffix)
    texts = set(layout.titles or ())
    for name, values in fields.items():
        if values.dtype.kind not in "biuf" and not is_words(values):
            raise FileFormatError(f"field {name!r} holds something other than numbers or words")
        words = {name, *(values.tolist() if is_words(values) else ())}
        if any(separator_of_row(line) for word in words for line in word.splitlines()[1:]):
            raise FileFormatError(
                f"field {name!r} has a line break, and then what looks like a row"
            )
        texts |= words
    encoding = _encoding_for("".join(texts), layout.encoding)

    head = f"{len(cloud)}\n" if suffix == ".pts" else ""
    if layout.titles:
        head += f"{layout.header_mark}{titles_row(layout.titles, layout.separator)}\n"
    stream.write(head.encode(encoding, KEEP_BYTES))
    for start in range(0, len(cloud), BLOCK_LINES):
        cells = [
            as_cells(columns[name][start : start + BLOCK_LINES], layout.decimal, name in AXES)
            for name in layout.names
        ]
        rows = (layout.separator.join(row) + "\n" for row in zip(*cells, strict=True))
        stream.write("".join(rows).encode(encoding, KEEP_BYTES))


def titles_row(titles: list[str], separator: str) -> str:
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerow(titles)
    return text.getvalue().removesuffix("\r\n")


def as_cells(values: np.ndarray, decimal: str | None = ".", is_axis: bool = False) -> list[str]:
    if values.dtype.kind in "UO":
        return [quoted_if_needed(word) for word in values.tolist()]
    if values.dtype.kind != "f":
        return [str(int(value)) for value in values.tolist()]
    # Either way gives the fewest digits that read back the same; `repr` is the faster.
    cells: Iterable[str]
    cells = (
        map(repr, values.tolist()) if values.dtype == np.float64 else values.astype(str).tolist()
    )
    if not is_axis:  # A gap makes floats of a column of codes, which must still look whole.
        cells = (cell.removesuffix(".0") for cell in cells)
    return [cell.replace(".", ",") for cell in cells] if decimal == "," else list(cells)


def _encoding_for(text: str, old: str) -> str:
    """Any code page is read as Windows-1252, so only that gives its words their bytes back."""
    try:
        text.encode(old, KEEP_BYTES)
    except UnicodeEncodeError:
        return "utf-8"
    return "utf-8" if old.startswith("utf") else old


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
