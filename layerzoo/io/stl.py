"""STL meshes, binary and text. The format shares no vertices, so each triangle gives three."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from layerzoo.io.cloud import FileFormatError, PointCloud
from layerzoo.io.lines import Line, numbered_lines, parse_rows
from layerzoo.text import open_text

_HEADER_BYTES = 84
_TRIANGLE = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("attribute", "<u2")])


def read(path: Path) -> PointCloud:
    size = path.stat().st_size
    with path.open("rb") as stream:
        header = stream.read(_HEADER_BYTES)
        count = int.from_bytes(header[-4:], "little")
        needed = _HEADER_BYTES + count * _TRIANGLE.itemsize
        # Binary files may start with "solid" too, so the size decides first.
        if size == needed:
            points = np.fromfile(stream, _TRIANGLE, count)["corners"].reshape(-1, 3)
        elif _is_text(path):
            points = parse_rows(_vertex_lines(numbered_lines(path)), 3)
        else:
            raise FileFormatError(
                f"truncated or corrupt: the header promises {count} triangles, "
                f"which take {needed} bytes, but the file has {size}"
            )
    return PointCloud(points, faces=np.arange(len(points)).reshape(-1, 3))


def _is_text(path: Path) -> bool:
    try:
        with open_text(path) as text:
            start = text.read(_HEADER_BYTES)
    except UnicodeError:
        return False
    return "solid" in start.lower() and "\0" not in start


def _vertex_lines(lines: Iterator[Line]) -> Iterator[Line]:
    corners, number, keyword = 0, 0, ""
    for number, text in lines:
        keyword, *rest = text.lower().split(maxsplit=1)
        if keyword == "vertex":
            corners += 1
            yield number, "".join(rest)
        elif keyword == "endfacet":
            if corners != 3:
                raise FileFormatError(f"line {number}: a facet has {corners} vertices, not 3")
            corners = 0
    if corners or not keyword.startswith("endsolid"):
        raise FileFormatError(f"truncated: the file ends at line {number} without 'endsolid'")
