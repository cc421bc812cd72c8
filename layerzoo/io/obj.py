"""Wavefront OBJ: the vertices in file order, their colours, and the faces."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from layerzoo.io.cloud import FileFormatError, PointCloud
from layerzoo.io.lines import Line, numbered_lines, parse_rows, without_comments
from layerzoo.io.polygons import triangulate

_DAMAGED = re.compile(r"[vf]?[-+.\d]")


def read(path: Path) -> PointCloud:
    vertices: list[Line] = []
    polygons = []
    for number, text in _statements(without_comments(numbered_lines(path))):
        keyword, *cells = text.lower().split()
        if keyword == "v":
            vertices.append((number, text[1:]))
        elif keyword == "f":
            polygons.append(_corners(cells, len(vertices), number))
        elif _DAMAGED.match(keyword):  # Skipping a vertex would renumber all later ones.
            raise FileFormatError(
                f"line {number}: expected a keyword such as 'v' or 'f', found {keyword[:40]!r}"
            )
    if not vertices:
        raise FileFormatError("no line starts with 'v', so there are no vertices")

    rows = [text.split() for _, text in vertices]
    has_colors = all(len(row) >= 6 for row in rows)
    width = 6 if has_colors else 3
    kept = ((line[0], " ".join(row[:width])) for line, row in zip(vertices, rows, strict=True))
    table = parse_rows(kept, width)
    colors = dict(zip(("red", "green", "blue"), table.T[3:], strict=False))
    return PointCloud(table[:, :3], colors, triangulate(polygons))


def _statements(lines: Iterable[Line]) -> Iterator[Line]:
    """Joins each line that ends with a backslash to the next."""
    pending = ""
    for number, text in lines:
        if text.endswith("\\"):
            pending += text[:-1] + " "
        else:
            yield number, pending + text
            pending = ""
    if pending:
        raise FileFormatError("truncated: the last line ends with a backslash")


def _corners(cells: list[str], vertices_so_far: int, number: int) -> list[int]:
    try:
        corners = [int(cell.partition("/")[0]) for cell in cells]
    except ValueError:
        corners = []
    if len(corners) < 3 or 0 in corners:
        raise FileFormatError(
            f"line {number}: a face needs three or more vertex numbers, counted from 1; "
            f"found {' '.join(cells)[:40]!r}"
        )
    return [corner - 1 if corner > 0 else vertices_so_far + corner for corner in corners]
