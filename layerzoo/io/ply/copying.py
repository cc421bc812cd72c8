"""Copies PLY with some of the points' properties set, and every other byte as it was."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import numpy as np
from plyfile import PlyProperty

from layerzoo.io.cloud import FileFormatError, find_name
from layerzoo.io.lines import blocks, byte_length, raw_lines
from layerzoo.io.ply.header import TYPES, Header, read_header
from layerzoo.io.ply.reading import binary_points, text_points
from layerzoo.io.ply.writing import ply_name, ply_type
from layerzoo.io.streaming import Copy, Feed, Samples, holds, overlay, read_span, widening
from layerzoo.io.text.cells import edited
from layerzoo.io.text.writing import as_cells
from layerzoo.text import KEEP_BYTES, encoding_of

BLOCK_POINTS = 1 << 20


def copy(path: Path, suffix: str, samples: Samples) -> Copy | None:
    header = read_header(path)
    if not header.can_stream:
        return None
    points = header.points
    types = {prop.name: header.value_type(points, prop) for prop in points.properties}
    lines, last = list(header.lines), max(header.places[points.name, name] for name in types)
    newline = lines[last][len(lines[last].rstrip("\r\n")) :]
    names, notes, added = {}, [], []
    for given, sample in samples.items():
        name = names[given] = find_name(ply_name(given), types) or ply_name(given)
        if name not in types:
            types[name] = np.dtype(ply_type(name, sample))
            added.append(f"{PlyProperty(name, types[name].str[1:])}{newline}")
        elif not holds(old := types[name], sample):
            types[name] = _wider(name, old, sample)
            lines[header.places[points.name, name]] = (
                f"{PlyProperty(name, types[name].str[1:])}{newline}"
            )
            notes.append(widening(name, old, types[name]))
    lines[last + 1 : last + 1] = added

    def run(stream: BinaryIO, feed: Feed) -> None:
        encoding = encoding_of(path) if header.ply.text else "utf-8"
        stream.write("".join(lines).encode(encoding, KEEP_BYTES))
        if header.ply.text:
            body = _text_body(path, header, _edited_rows(path, header, types, names, feed))
            stream.writelines(text.encode(encoding, KEEP_BYTES) for text in body)
        else:
            _copy_binary(stream, path, header, types, names, feed)

    return Copy(run, notes)


def _wider(name: str, old: np.dtype, sample: np.ndarray) -> np.dtype:
    for dtype in map(np.dtype, TYPES):
        if old.itemsize < 8 and np.can_cast(old, dtype) and holds(dtype, sample):
            return dtype
    raise FileFormatError(f"no type of PLY holds both the old and the new values of {name!r}")


def _copy_binary(
    stream: BinaryIO,
    path: Path,
    header: Header,
    types: dict[str, np.dtype],
    names: dict[str, str],
    feed: Feed,
) -> None:
    dtype = np.dtype(list(types.items())).newbyteorder(header.ply.byte_order)
    with path.open("rb") as source:
        stream.writelines(read_span(source, range(byte_length(header.lines), header.points_start)))
        for old in binary_points(source, header, BLOCK_POINTS):
            rows = np.zeros(len(old), dtype)
            for prop in header.points.properties:
                rows[prop.name] = old[prop.name]
            for name, values in feed.take(len(rows)).items():
                overlay(name, rows[names[name]], values)
            stream.write(rows.view(np.uint8).data)
        stream.writelines(read_span(source, range(source.tell(), path.stat().st_size)))


def _edited_rows(
    path: Path, header: Header, types: dict[str, np.dtype], names: dict[str, str], feed: Feed
) -> Iterator[tuple[int, str, str]]:
    width = len(header.points.properties)
    for block in blocks(text_points(path, header)):
        changed, added = {}, []
        for name, values in feed.take(len(block)).items():
            column = np.zeros(len(block), types[names[name]])
            overlay(name, column, values)
            if (place := list(types).index(names[name])) < width:
                changed[place] = np.where(np.ma.getmaskarray(values), "", as_cells(column)).tolist()
            else:
                added.append(as_cells(column))
        for row, (number, text) in enumerate(block):
            if (found := len(text.split())) != width:
                raise FileFormatError(f"line {number}: expected {width} values, found {found}")
            given = {place: cells[row] for place, cells in changed.items() if cells[row]}
            yield number, text, edited(text, " ", width, given, [cells[row] for cells in added])


def _text_body(path: Path, header: Header, rows: Iterator[tuple[int, str, str]]) -> Iterator[str]:
    row = next(rows, None)
    for number, text in islice(raw_lines(path), len(header.lines), None):
        if row is not None and number == row[0]:
            text = text.replace(row[1], row[2], 1)
            row = next(rows, None)
        yield text
