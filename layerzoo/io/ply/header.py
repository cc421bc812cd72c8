"""A PLY file's header, and where it puts the points."""

import io
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from plyfile import PlyData, PlyElement, PlyListProperty, PlyParseError, PlyProperty

from layerzoo.io.cloud import FileFormatError
from layerzoo.io.lines import PADDING, byte_length, header_lines

TYPES = ("u1", "i1", "u2", "i2", "i4", "u4", "f4", "f8")

_ELEMENT = re.compile(r"element\s+(\S+)\s+(\d+)")
_LONG_PROPERTY = re.compile(r"(property\s+(?:list\s+\S+\s+)?)(u?int64)\s+(\S+)")


@dataclass(frozen=True)
class Header:
    """
    Attributes:
        lines: as in the file, with their endings.
        ply: the elements, with no rows. plyfile lacks 64-bit integers, so there they are doubles.
        long_types: the true types of those, by element and property.
        places: the index in `lines` of each property, by element and property.
    """

    lines: list[str]
    ply: PlyData
    counts: dict[str, int]
    long_types: dict[tuple[str, str], str]
    places: dict[tuple[str, str], int]

    @property
    def points(self) -> PlyElement:
        """`vertex`, or else the only element with coordinates."""
        if "vertex" in self.ply:
            return self.ply["vertex"]
        found = [e for e in self.ply if {"x", "y", "z"} <= {p.name.lower() for p in e.properties}]
        if len(found) != 1:
            raise FileFormatError(
                f"the header has no 'element vertex', and {len(found)} others with x, y and z"
            )
        return found[0]

    @property
    def before_points(self) -> list[PlyElement]:
        return list(self.ply.elements[: self.ply.elements.index(self.points)])

    @property
    def can_stream(self) -> bool:
        """Whether the header alone tells where each of the points' values lies."""
        elements = [self.points] if self.ply.text else [*self.before_points, self.points]
        return not any(map(has_lists, elements))

    @property
    def points_start(self) -> int:
        """In a binary file that can be streamed."""
        sizes = (self.counts[e.name] * self.row_type(e).itemsize for e in self.before_points)
        return byte_length(self.lines) + sum(sizes)

    def value_type(self, element: PlyElement, prop: PlyProperty) -> np.dtype:
        return np.dtype(self.long_types.get((element.name, prop.name), prop.val_dtype))

    def row_type(self, element: PlyElement) -> np.dtype:
        """The binary layout of a row without lists."""
        layout = [(prop.name, self.value_type(element, prop)) for prop in element.properties]
        return np.dtype(layout).newbyteorder(self.ply.byte_order)


def read_header(path: Path) -> Header:
    lines, plain, element = [], [], ""
    counts, long_types, places = {}, {}, {}
    for number, line in header_lines(path):
        lines.append(line)
        text = (
            line.strip(PADDING)
            .replace("\xa0", " ")
            .strip()
            .encode("ascii", errors="backslashreplace")
            .decode()
        )
        if number == 1:
            if (text := text.lower()) != "ply":
                raise FileFormatError("line 1: expected 'ply'")
        elif match := _ELEMENT.fullmatch(text):
            element = match[1]
            counts[element], text = int(match[2]), f"element {element} 0"
        elif text.startswith("element"):
            raise FileFormatError(f"line {number}: expected 'element NAME COUNT'")
        elif text.startswith("obj_info") and element:  # plyfile takes it only before any element.
            text = f"comment {text}"
        elif text.startswith("property"):
            places[element, text.split()[-1]] = number - 1
            if match := _LONG_PROPERTY.fullmatch(text):
                long_types[element, match[3]], text = match[2], f"{match[1]}double {match[3]}"
        plain.append(f"{text}\n")
        if text == "end_header":
            break
    else:
        raise FileFormatError("truncated: the header has no 'end_header'")
    try:
        ply = PlyData.read(io.BytesIO("".join(plain).encode()), mmap=False)
    except PlyParseError as error:
        raise FileFormatError(f"header: {error}") from error
    ply.elements = [e for e in ply if e.properties or e.name == "vertex"]
    return Header(lines, ply, counts, long_types, places)


def has_lists(element: PlyElement) -> bool:
    return any(isinstance(prop, PlyListProperty) for prop in element.properties)


def row_with_lists(element: PlyElement, order: str, lengths: dict[str, int]) -> np.dtype:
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


def header_bytes(ply: PlyData) -> bytes:
    return f"{ply.header}\n".encode("ascii")
