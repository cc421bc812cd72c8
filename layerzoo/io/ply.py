"""PLY, through plyfile.

plyfile parses and composes headers, and handles lists of uneven length. It would take the other
rows one at a time in Python, so they go through NumPy in one piece.
"""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from plyfile import PlyData, PlyElement, PlyListProperty, PlyParseError, PlyProperty

from layerzoo.io.cloud import (
    FileFormatError,
    PointCloud,
    find_name,
    fits,
    from_columns,
    scalar_columns,
)
from layerzoo.io.lines import (
    Line,
    as_declared,
    expect_end,
    load_table,
    numbered_lines,
    parse_row,
    parse_rows,
    take,
    with_plain_header,
)
from layerzoo.io.polygons import triangulate

Columns = dict[str, np.ndarray]

_PLY_TYPES = ("i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8")
_ELEMENT = re.compile(r"element\s+(\S+)\s+(\d+)")


@dataclass(frozen=True)
class _Source:
    header: PlyData
    point_count: int
    other_elements: dict[str, Columns]


def read(path: Path) -> PointCloud:
    with path.open("rb") as file:
        stream = with_plain_header(file)
        header, counts, header_lines = _read_header(stream)
        if header.text:
            lines = numbered_lines(stream, header_lines + 1)
            elements = {e.name: _read_text(lines, e, counts[e.name]) for e in header}
            expect_end(lines)
        else:
            body = io.BytesIO(stream.read())
            elements = {
                e.name: _read_binary(body, e, counts[e.name], header.byte_order) for e in header
            }
            if (rest := body.read()).strip(b"\0 \r\n"):
                raise FileFormatError(f"{len(rest)} bytes more than the header promises")
    vertices = elements.pop("vertex")
    source = _Source(header, counts["vertex"], elements)
    return from_columns(vertices, _triangles(elements), source)


def write(stream: BinaryIO, cloud: PointCloud, suffix: str) -> None:
    source = cloud.source if isinstance(cloud.source, _Source) else _Source(PlyData(), 0, {})
    # The other elements refer to vertices by number, so they go with the vertices they came with.
    others = dict(source.other_elements) if len(cloud) == source.point_count else {}
    old_faces = _triangles(others)
    if cloud.faces is None:
        if old_faces is not None:
            del others["face"]
    elif old_faces is None or not np.array_equal(cloud.faces, old_faces):
        others["face"] = {"vertex_indices": cloud.faces.astype(np.int32)}

    old_vertex = source.header["vertex"].properties if "vertex" in source.header else ()
    lists = {prop.name for prop in old_vertex if isinstance(prop, PlyListProperty)}
    vertices = {}
    for axis, values in zip("xyz", cloud.points.T, strict=True):
        was_single = any(p.name == axis and p.val_dtype == "f4" for p in old_vertex)
        vertices[axis] = values.astype("f4") if was_single and fits(values, "f4") else values
    vertices |= scalar_columns({k: v for k, v in cloud.fields.items() if k not in lists})
    vertices |= {k: v for k, v in cloud.fields.items() if k in lists}

    elements = [
        _describe(name, columns) for name, columns in ({"vertex": vertices} | others).items()
    ]
    comments = source.header.comments
    for element in source.header:
        comments += element.comments
    ply = PlyData(elements, byte_order="<", comments=comments, obj_info=source.header.obj_info)
    stream.write(_header_bytes(ply))
    for element in elements:
        _write_rows(stream, element)


def _read_header(stream: BinaryIO) -> tuple[PlyData, dict[str, int], int]:
    """Returns the header with no rows, the row count of each element, and the header's lines."""
    if stream.readline(16).removeprefix(b"\xef\xbb\xbf").strip().lower() != b"ply":
        raise FileFormatError("line 1: expected 'ply'")
    lines, counts = ["ply"], {}
    while lines[-1] != "end_header":
        line = stream.readline()
        if not line:
            raise FileFormatError("truncated: the header has no 'end_header'")
        text = line.decode("ascii", errors="backslashreplace").strip()
        if element := _ELEMENT.fullmatch(text):
            counts[element[1]] = int(element[2])
            text = f"element {element[1]} 0"
        elif text.startswith("element"):
            raise FileFormatError(f"line {len(lines) + 1}: expected 'element NAME COUNT'")
        lines.append(text)
    try:
        header = PlyData.read(io.BytesIO("\n".join([*lines, ""]).encode()), mmap=False)
    except PlyParseError as error:
        raise FileFormatError(f"header: {error}") from error
    if "vertex" not in header:
        raise FileFormatError("the header has no 'element vertex'")
    header.elements = [e for e in header if e.properties or e.name == "vertex"]
    return header, counts, len(lines)


def _read_text(lines: Iterator[Line], element: PlyElement, count: int) -> Columns:
    rows = take(lines, count, f"{element.name!r} rows")
    properties = element.properties
    if any(isinstance(prop, PlyListProperty) for prop in properties):
        parts = _text_lists(list(rows), element)
    else:
        parts = list(parse_rows(rows, len(properties)).T)
    columns = {}
    for prop, part in zip(properties, parts, strict=True):
        # Map coordinates are often declared as float32 but printed in full.
        keep = part.dtype.hasobject or prop.name.lower() in ("x", "y", "z")
        columns[prop.name] = (
            part if keep else as_declared(part, np.dtype(prop.val_dtype), prop.name)
        )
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


def _read_binary(body: io.BytesIO, element: PlyElement, count: int, order: str) -> Columns:
    start = body.tell()
    rest = memoryview(body.getvalue())[start:]
    lists = [prop.name for prop in element.properties if isinstance(prop, PlyListProperty)]
    shortest = _row_dtype(element, order, dict.fromkeys(lists, 0)).itemsize
    if count * shortest > len(rest):
        raise FileFormatError(
            f"truncated: the header promises {count} {element.name!r} rows, "
            f"but the file has room for {len(rest) // shortest}"
        )

    # Guess that every list is as long as in the first row.
    lengths = dict.fromkeys(lists, 0)
    for name in lists if count else ():
        layout = _row_dtype(element, order, lengths).fields
        assert layout is not None
        length_type, offset = layout[f"{name} length"][:2]
        if offset + length_type.itemsize <= len(rest):
            length = int(np.frombuffer(rest, length_type, 1, offset)[0])
            lengths[name] = length if 0 <= length < min(len(rest), 1 << 16) else 0
    dtype = _row_dtype(element, order, lengths)
    if count * dtype.itemsize <= len(rest):
        records = np.frombuffer(rest, dtype, count)
        if all((records[f"{name} length"] == lengths[name]).all() for name in lists):
            body.seek(start + records.nbytes)
            return _native_columns(records, element)

    counted = PlyElement(element.name, element.properties, count)
    header = _header_bytes(PlyData([counted], byte_order=order))
    alone = io.BytesIO(header + rest)
    try:
        records = PlyData.read(alone, mmap=False)[element.name].data
    except PlyParseError as error:
        raise FileFormatError(f"truncated or corrupt: {error}") from error
    body.seek(start + alone.tell() - len(header))
    return _native_columns(records, element)


def _row_dtype(element: PlyElement, order: str, lengths: dict[str, int]) -> np.dtype:
    """The binary layout of a row whose lists have the given lengths."""
    layout: list[tuple] = []
    for prop in element.properties:
        if isinstance(prop, PlyListProperty):
            length_type, value_type = prop.list_dtype(order)
            layout.append((f"{prop.name} length", length_type))
            layout.append((prop.name, value_type, (lengths[prop.name],)))
        else:
            layout.append((prop.name, prop.dtype(order)))
    return np.dtype(layout)


def _native_columns(records: np.ndarray, element: PlyElement) -> Columns:
    columns = {prop.name: records[prop.name] for prop in element.properties}
    return {name: v.astype(v.dtype.newbyteorder("=")) for name, v in columns.items()}


def _triangles(elements: dict[str, Columns]) -> np.ndarray | None:
    face = elements.get("face", {})
    name = find_name("vertex_indices", face) or find_name("vertex_index", face)
    if name is None:
        if any(len(values) for values in face.values()):
            raise FileFormatError(f"the faces have no vertex_indices, only {list(face)}")
        return None
    if face[name].ndim == 1 and not face[name].dtype.hasobject:
        raise FileFormatError(f"the faces' {name} must be a list property")
    return triangulate(face[name])


def _describe(name: str, columns: Columns) -> PlyElement:
    layout, properties = [], []
    for key, values in columns.items():
        key = re.sub(r"\s", "_", key)
        longest: int | None
        if values.dtype.hasobject:
            if not all(isinstance(row, np.ndarray) for row in values):
                raise FileFormatError(f"PLY holds only numbers, but field {key!r} holds objects")
            value_type = _ply_type(key, np.concatenate([*values, np.empty(0, "u1")]))
            longest = max(map(len, values), default=0)
            layout.append((key, "O", ()))
        else:
            value_type = _ply_type(key, values)
            longest = values.shape[1] if values.ndim > 1 else None
            layout.append((key, f"<{value_type}", values.shape[1:]))
        if longest is None:
            properties.append(PlyProperty(key, value_type))
        else:
            properties.append(PlyListProperty(key, "u1" if longest < 256 else "u4", value_type))
    records = np.empty(len(values), layout)
    for prop, values in zip(properties, columns.values(), strict=True):
        records[prop.name] = values
    element = PlyElement(name, properties, len(records))
    element.data = records
    return element


def _ply_type(name: str, values: np.ndarray) -> str:
    """Keeps a field's type if PLY has it, and else finds one that holds its values exactly."""
    if values.dtype.str[1:] in _PLY_TYPES:
        return values.dtype.str[1:]
    for candidate in {"b": ("u1",), "f": ("f4", "f8")}.get(values.dtype.kind, ("i4", "u4", "f8")):
        if fits(values, candidate):
            return candidate
    raise FileFormatError(f"PLY has no type for the {values.dtype} values of field {name!r}")


def _write_rows(stream: BinaryIO, element: PlyElement) -> None:
    records = element.data
    if records.dtype.hasobject:
        alone, buffer = PlyData([element], byte_order="<"), io.BytesIO()
        alone.write(buffer)
        stream.write(buffer.getbuffer()[len(_header_bytes(alone)) :])
        return
    lengths = {key: records[key].shape[1] for key in records.dtype.names if records[key].ndim > 1}
    if lengths:
        packed = np.empty(len(records), _row_dtype(element, "<", lengths))
        for key in records.dtype.names:
            packed[key] = records[key]
        for key, length in lengths.items():
            packed[f"{key} length"] = length
        records = packed
    stream.write(records.view(np.uint8).data)


def _header_bytes(ply: PlyData) -> bytes:
    return f"{ply.header}\n".encode("ascii")
