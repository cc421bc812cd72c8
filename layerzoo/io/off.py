"""OFF meshes, with the normals, colours and texture coordinates of NOFF, COFF and STOFF."""

import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np

from layerzoo.io.cloud import FileFormatError, PointCloud, column_name, from_columns
from layerzoo.io.lines import (
    Line,
    blocks,
    expect_end,
    load_table,
    numbered_lines,
    parse_row,
    parse_rows,
    take,
    without_comments,
)
from layerzoo.io.polygons import triangulate

# ModelNet has files whose counts follow the keyword without a space.
_KEYWORD = re.compile(r"(ST)?(C)?(N)?OFF\s*(.*)", re.IGNORECASE)
_COUNTS = re.compile(r"(\d+)\s+(\d+)(\s+\d+)?")


def read(path: Path) -> PointCloud:
    lines = without_comments(numbered_lines(path))
    number, text = next(lines, (1, ""))
    keyword = _KEYWORD.fullmatch(text)
    if keyword is None:
        raise FileFormatError(f"line {number}: expected 'OFF', found {text[:40]!r}")
    textured, colored, normals, text = keyword.groups()
    if not text:
        number, text = next(lines, (number + 1, ""))
    counts = _COUNTS.fullmatch(text)
    if counts is None:
        raise FileFormatError(
            f"line {number}: expected the numbers of vertices and faces, found {text[:40]!r}"
        )
    table = _vertices(take(lines, int(counts[1]), "vertices"))
    triangles = [_faces(block) for block in blocks(take(lines, int(counts[2]), "faces"))]
    expect_end(lines)

    names = ["x", "y", "z"] + ["nx", "ny", "nz"] * bool(normals)
    texture = ["u", "v"] * bool(textured)
    if colored:
        names += ["red", "green", "blue", "alpha"][: table.shape[1] - len(names) - len(texture)]
    names += texture
    names += [column_name(i) for i in range(len(names), table.shape[1])]
    found = [part for part in triangles if part is not None]
    faces = np.concatenate(found) if found else None
    return from_columns(dict(zip(names, table.T, strict=False)), faces)


def _vertices(lines: Iterator[Line]) -> np.ndarray:
    first = next(lines, None)
    if first is None:
        return np.empty((0, 3))
    return parse_rows(chain([first], lines), max(3, len(first[1].split())))


def _faces(block: list[Line]) -> np.ndarray | None:
    table = load_table([text for _, text in block])
    if table is not None and table[0, 0] in range(table.shape[1]):
        corners = int(table[0, 0])
        if (table[:, 0] == corners).all():
            return triangulate(table[:, 1 : 1 + corners])
    polygons = []
    for line in block:
        count, *values = parse_row(line)  # A colour may follow the corners.
        if count not in range(len(values) + 1):
            raise FileFormatError(
                f"line {line[0]}: a face of {count:g} corners lists {len(values)}"
            )
        polygons.append(values[: int(count)])
    return triangulate(polygons)
