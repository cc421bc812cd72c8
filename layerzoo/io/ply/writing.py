"""Writes a cloud as binary PLY."""

import io
import re
from collections.abc import Iterable
from typing import BinaryIO

import numpy as np
from plyfile import PlyData, PlyElement, PlyListProperty, PlyProperty

from layerzoo.io.cloud import FileFormatError, PointCloud, fits, scalar_columns
from layerzoo.io.ply.header import TYPES, header_bytes, row_with_lists
from layerzoo.io.ply.reading import Columns, Source, triangles


def write(stream: BinaryIO, cloud: PointCloud, suffix: str) -> None:
    source = cloud.source if isinstance(cloud.source, Source) else None
    old = source.header.ply if source else PlyData()
    points_name = source.header.points.name if source else "vertex"
    # The other elements refer to vertices by number, so they go with the vertices they came with.
    others = {}
    if source and len(cloud) == source.header.counts[points_name]:
        others = dict(source.other_elements)
    old_faces = triangles(others)
    if cloud.faces is None:
        if old_faces is not None:
            del others["face"]
    elif old_faces is None or not np.array_equal(cloud.faces, old_faces):
        others["face"] = {"vertex_indices": cloud.faces.astype(np.int32)}

    old_vertex = old[points_name].properties if source else ()
    lists = {prop.name for prop in old_vertex if isinstance(prop, PlyListProperty)}
    vertices = {}
    for axis, values in zip("xyz", cloud.points.T, strict=True):
        was_single = any(p.name == axis and p.val_dtype == "f4" for p in old_vertex)
        vertices[axis] = values.astype("f4") if was_single and fits(values, "f4") else values
    vertices |= scalar_columns({k: v for k, v in cloud.fields.items() if k not in lists})
    vertices |= {k: v for k, v in cloud.fields.items() if k in lists}

    # Few programs read 64-bit integers, so only those that came as such stay so.
    long_types = {}
    for element_name, name in source.header.long_types if source else ():
        values = vertices.get(name) if element_name == points_name else None
        if values is not None and values.ndim == 1 and values.dtype in (np.int64, np.uint64):
            long_types[name], vertices[name] = values.dtype.name, values.view("f8")

    elements = [_describe(*item) for item in ({points_name: vertices} | others).items()]
    comments = [*old.comments, *(comment for element in old for comment in element.comments)]
    head = header_bytes(PlyData(elements, byte_order="<", comments=comments, obj_info=old.obj_info))
    for name, kind in long_types.items():
        head = head.replace(
            f"property double {name}\n".encode(), f"property {kind} {name}\n".encode(), 1
        )
    stream.write(head)
    for element in elements:
        _write_rows(stream, element)


def write_chunks(stream: BinaryIO, clouds: Iterable[PointCloud], count: int) -> None:
    """Writes `count` points that come in at least one cloud, whose fields have types of PLY."""
    for number, cloud in enumerate(clouds):
        columns = dict(zip("xyz", cloud.points.T, strict=True)) | scalar_columns(cloud.fields)
        element = _describe("vertex", columns)
        if number == 0:
            whole = PlyElement("vertex", element.properties, count)
            stream.write(header_bytes(PlyData([whole], byte_order="<")))
        _write_rows(stream, element)


def _describe(name: str, columns: Columns) -> PlyElement:
    layout, properties = [], []
    for key, values in columns.items():
        key = ply_name(key)
        longest: int | None
        if values.dtype.hasobject:
            if not all(isinstance(row, np.ndarray) for row in values):
                raise FileFormatError(f"PLY holds only numbers, but field {key!r} holds others")
            value_type = ply_type(key, np.concatenate([*values, np.empty(0, "u1")]))
            longest = max(map(len, values), default=0)
            layout.append((key, "O", ()))
        else:
            value_type = ply_type(key, values)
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


def ply_name(name: str) -> str:
    if not name.isascii():
        raise FileFormatError(f"PLY needs a name of ASCII characters, not {name!r}")
    return re.sub(r"\s", "_", name)


def ply_type(name: str, values: np.ndarray) -> str:
    """Keeps a field's type if PLY has it, and else finds one that holds its values exactly."""
    if values.dtype.str[1:] in TYPES:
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
        stream.write(buffer.getbuffer()[len(header_bytes(alone)) :])
        return
    lengths = {key: records[key].shape[1] for key in records.dtype.names if records[key].ndim > 1}
    if lengths:
        packed = np.empty(len(records), row_with_lists(element, "<", lengths))
        for key in records.dtype.names:
            packed[key] = records[key]
        for key, length in lengths.items():
            packed[f"{key} length"] = length
        records = packed
    stream.write(records.view(np.uint8).data)
