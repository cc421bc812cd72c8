"""Reads PLY."""

import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from plyfile import PlyData, PlyElement, PlyListProperty, PlyParseError

from layerzoo.io.cloud import FileFormatError, PointCloud, find_name, from_columns
from layerzoo.io.lines import (
    EXACT_INTEGERS,
    Line,
    as_declared,
    blocks,
    byte_length,
    expect_end,
    load_table,
    long_integers,
    numbered_lines,
    parse_row,
    parse_rows,
    take,
)
from layerzoo.io.ply.header import Header, has_lists, header_bytes, read_header, row_with_lists
from layerzoo.io.polygons import triangulate
from layerzoo.io.streaming import Scan, Wanted, read_exactly, read_span, steps

Columns = dict[str, np.ndarray]


@dataclass(frozen=True)
class Source:
    header: Header
    other_elements: dict[str, Columns]


def read(path: Path) -> PointCloud:
    header = read_header(path)
    points_name, elements = header.points.name, {}
    if header.ply.text:
        lines = numbered_lines(path, len(header.lines))
        for element in header.ply:
            elements[element.name] = _parse_text(_rows(lines, header, element), header, element)
        expect_end(lines)
    else:
        with path.open("rb") as stream:
            stream.seek(byte_length(header.lines))
            body = io.BytesIO(stream.read())
        for element in header.ply:
            elements[element.name] = _native(_read_binary(body, header, element), header, element)
        _expect_end([body.read()])
    points = elements.pop(points_name)
    return from_columns(points, triangles(elements), Source(header, elements))


def scan(path: Path, wanted: Wanted, size: int) -> Scan | None:
    header = read_header(path)
    if not header.can_stream:
        return None
    points = header.points

    def chunks() -> Iterator[Columns]:
        if header.ply.text:
            yield _parse_text([], header, points)
            first_row = 1
            for block in blocks(text_points(path, header), size):
                yield _parse_text(block, header, points, first_row)
                first_row += len(block)
        else:
            with path.open("rb") as stream:
                for rows in binary_points(stream, header, size):
                    yield _native(rows, header, points)

    return Scan(map(from_columns, chunks()), header.counts[points.name])


def text_points(path: Path, header: Header) -> Iterator[Line]:
    lines = numbered_lines(path, len(header.lines))
    for element in header.ply:
        is_points = element is header.points
        yield from (row for row in _rows(lines, header, element) if is_points)
    expect_end(lines)


def binary_points(stream: BinaryIO, header: Header, size: int) -> Iterator[np.ndarray]:
    """Yields the points' rows as they are stored, `size` at a time and at least once."""
    points, start, end = header.points, header.points_start, stream.seek(0, io.SEEK_END)
    dtype, count = header.row_type(points), header.counts[points.name]
    _check_room(points, count, dtype.itemsize, max(end - start, 0))
    if not any(header.counts[e.name] for e in header.ply.elements[len(header.before_points) + 1 :]):
        _expect_end(read_span(stream, range(start + count * dtype.itemsize, end)))
    stream.seek(start)
    for step in steps(count, size):
        yield np.frombuffer(read_exactly(stream, step * dtype.itemsize), dtype, step)


def _rows(lines: Iterator[Line], header: Header, element: PlyElement) -> Iterator[Line]:
    return take(lines, header.counts[element.name], f"{element.name!r} rows")


def _expect_end(rest: Iterable[bytes]) -> None:
    sizes = [(len(part), len(part.strip(b"\0 \r\n"))) for part in rest]
    if any(data for _, data in sizes):
        raise FileFormatError(
            f"{sum(size for size, _ in sizes)} bytes more than the header promises"
        )


def _check_room(element: PlyElement, count: int, row_size: int, room: int) -> None:
    if count * row_size > room:
        raise FileFormatError(
            f"truncated: the header promises {count} {element.name!r} rows, "
            f"but the file has room for {room // row_size}"
        )


def _parse_text(
    rows: Iterable[Line], header: Header, element: PlyElement, first_row: int = 1
) -> Columns:
    if has_lists(element):
        parts = _text_lists(list(rows), element)
    else:
        rows = list(rows) if header.long_types else rows  # They may be needed twice.
        parts = list(parse_rows(rows, len(element.properties)).T)
    columns = {}
    for i, (prop, part) in enumerate(zip(element.properties, parts, strict=True)):
        dtype = header.value_type(element, prop)
        # Map coordinates are often declared as float32 but printed in full.
        if part.dtype.hasobject or prop.name.lower() in ("x", "y", "z"):
            columns[prop.name] = part
        elif dtype == prop.val_dtype or not (abs(part) >= EXACT_INTEGERS).any():
            columns[prop.name] = as_declared(part, dtype, prop.name, first_row)
        elif has_lists(element):
            raise FileFormatError(
                f"{prop.name} is past 2**53, the limit in rows of text with lists"
            )
        else:
            columns[prop.name] = long_integers(rows, slice(i, i + 1), dtype, prop.name)[:, 0]
    return columns


def _text_lists(rows: list[Line], element: PlyElement) -> list[np.ndarray]:
    """Parses rows that hold lists: into (N, length) where all are equally long, else objects."""
    table = load_table([text for _, text in rows])
    if table is not None:
        places = _places(table[0].tolist(), element, rows[0][0])
        lengths = table[:, [place.start - 1 for place in places if isinstance(place, slice)]]
        if (lengths == lengths[0]).all():
            return [table[:, place] for place in places]
    parts = [np.empty(len(rows), dtype=prop.dtype()) for prop in element.properties]
    for i, row in enumerate(rows):
        values = np.array(parse_row(row))
        places = _places(values.tolist(), element, row[0])
        for prop, part, place in zip(element.properties, parts, places, strict=True):
            value = np.atleast_1d(values[place])
            value = as_declared(value, np.dtype(prop.val_dtype), f"{prop.name} on line {row[0]}")
            part[i] = value if isinstance(place, slice) else value[0]
    return parts


def _places(row: list[float], element: PlyElement, number: int) -> list[int | slice]:
    """Says where in a row of text each property lies."""
    places: list[int | slice] = []
    at = 0
    for prop in element.properties:
        if not isinstance(prop, PlyListProperty):
            places.append(at)
        elif at < len(row) and row[at] in range(len(row)):
            places.append(slice(at + 1, at + 1 + int(row[at])))
            at += int(row[at])
        at += 1
    if at != len(row) or len(places) != len(element.properties):
        raise FileFormatError(f"line {number}: {len(row)} values don't make one {element.name!r}")
    return places


def _read_binary(body: io.BytesIO, header: Header, element: PlyElement) -> np.ndarray:
    count, order = header.counts[element.name], header.ply.byte_order
    start = body.tell()
    rest = memoryview(body.getvalue())[start:]
    lists = [prop.name for prop in element.properties if isinstance(prop, PlyListProperty)]
    shortest = row_with_lists(element, order, dict.fromkeys(lists, 0)).itemsize
    _check_room(element, count, shortest, len(rest))

    # Guess that every list is as long as in the first row.
    lengths = dict.fromkeys(lists, 0)
    for name in lists if count else ():
        layout = row_with_lists(element, order, lengths).fields
        assert layout is not None
        length_type, offset = layout[f"{name} length"][:2]
        if offset + length_type.itemsize <= len(rest):
            length = int(np.frombuffer(rest, length_type, 1, offset)[0])
            lengths[name] = length if 0 <= length < min(len(rest), 1 << 16) else 0
    dtype = row_with_lists(element, order, lengths)
    if count * dtype.itemsize <= len(rest):
        records = np.frombuffer(rest, dtype, count)
        if all((records[f"{name} length"] == lengths[name]).all() for name in lists):
            body.seek(start + records.nbytes)
            return records

    counted = PlyElement(element.name, element.properties, count)
    front = header_bytes(PlyData([counted], byte_order=order))
    alone = io.BytesIO(front + rest)
    try:
        records = PlyData.read(alone, mmap=False)[element.name].data
    except PlyParseError as error:
        raise FileFormatError(f"truncated or corrupt: {error}") from error
    body.seek(start + alone.tell() - len(front))
    return records


def _native(records: np.ndarray, header: Header, element: PlyElement) -> Columns:
    columns = {}
    for prop in element.properties:
        stored, dtype = records[prop.name], header.value_type(element, prop)
        column = columns[prop.name] = stored.astype(stored.dtype.newbyteorder("="))
        if not column.dtype.hasobject:
            columns[prop.name] = column.view(dtype)
        elif dtype != prop.val_dtype:
            for i, values in enumerate(column):
                column[i] = values.astype("f8").view(dtype)
    return columns


def triangles(elements: dict[str, Columns]) -> np.ndarray | None:
    face = elements.get("face", {})
    name = find_name("vertex_indices", face) or find_name("vertex_index", face)
    if name is None:
        if any(len(values) for values in face.values()):
            raise FileFormatError(f"the faces have no vertex_indices, only {list(face)}")
        return None
    if face[name].ndim == 1 and not face[name].dtype.hasobject:
        raise FileFormatError(f"the faces' {name} must be a list property")
    return triangulate(face[name])
