"""Writes delimited text, laid out like the file that the cloud came from."""

import csv
import io
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import BinaryIO

import numpy as np

from layerzoo.io.cloud import FileFormatError, PointCloud, scalar_columns
from layerzoo.io.lines import BLOCK_LINES
from layerzoo.io.text_layout import AXES, Layout, default_names


def write(stream: BinaryIO, cloud: PointCloud, suffix: str) -> None:
    fields = scalar_columns(cloud.fields)
    columns = dict(zip(AXES, cloud.points.T, strict=True)) | fields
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
        cells = [_format(n, columns[n][start : start + BLOCK_LINES], layout) for n in layout.names]
        rows = zip(*cells, strict=True)
        text.writelines(layout.separator.join(row) + "\n" for row in rows)
    text.detach()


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


def _format(name: str, values: np.ndarray, layout: Layout) -> list[str]:
    if values.dtype.kind == "U":
        return [_quoted_if_needed(word) for word in values.tolist()]
    if values.dtype.kind != "f":
        return [str(int(value)) for value in values.tolist()]
    # Either way gives the fewest digits that read back the same; `repr` is the faster.
    cells: Iterable[str]
    cells = map(repr, values.tolist()) if values.dtype == np.float64 else values.astype(str)
    if name not in AXES:  # A gap makes floats of a column of codes, which must still look whole.
        cells = (cell.removesuffix(".0") for cell in cells)
    return [cell.replace(".", ",") for cell in cells] if layout.decimal == "," else list(cells)


def _quoted_if_needed(cell: str) -> str:
    plain = re.fullmatch(r"[\w.+-]+", cell)
    return cell if plain else '"' + cell.replace('"', '""') + '"'
