"""All of a LAS file but its points, as the bytes that were read.

laspy parses the header and the records and composes them again, which changes dates, names and
declared ranges, and drops waveforms. Here a copy changes only the counts and positions that move.
"""

import struct
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

import numpy as np

from layerzoo.io.cloud import FileFormatError

# The header's entries that are read or set: position and layout.
_ENTRIES = {
    "encoding": (6, "<H"),
    "minor_version": (25, "B"),
    "header_size": (94, "<H"),
    "points_start": (96, "<I"),
    "record_count": (100, "<I"),
    "format": (104, "B"),
    "point_size": (105, "<H"),
    "legacy_count": (107, "<I"),
    "legacy_returns": (111, "<5I"),
    "scales": (131, "<3d"),
    "offsets": (155, "<3d"),
    "extent": (179, "<6d"),
    "waveforms_start": (227, "<Q"),
    "extended_start": (235, "<Q"),
    "extended_count": (243, "<I"),
    "count": (247, "<Q"),
    "returns": (255, "<15Q"),
}
_HEADER_SIZES = (227, 227, 227, 235, 375)  # By minor version.
_RECORD_HEADER, _EXTENDED_RECORD_HEADER = 54, 60
_MOST_RECORDS = 100_000
COMPRESSED = 0x80

Key = tuple[bytes, int]


class Header:
    """The public header block. An entry that its version lacks is 0, and can't be set."""

    def __init__(self, raw: bytes | bytearray) -> None:
        self.raw = bytearray(raw)

    def __getitem__(self, name: str) -> Any:
        position, layout = _ENTRIES[name]
        if position >= self.smallest_size:
            return 0
        values = struct.unpack_from(layout, self.raw, position)
        return values[0] if len(values) == 1 else np.array(values)

    def __setitem__(self, name: str, value: Any) -> None:
        position, layout = _ENTRIES[name]
        if position < self.smallest_size:
            struct.pack_into(layout, self.raw, position, *np.ravel(value).tolist())

    def set_counts(self, returns: np.ndarray) -> None:
        """Takes the number of points with each return number from 0 to 15."""
        count = int(returns.sum())
        self["count"], self["returns"] = count, returns[1:]
        if self["minor_version"] < 4 or self["legacy_count"]:
            self["legacy_count"], self["legacy_returns"] = count, returns[1:6]

    @property
    def smallest_size(self) -> int:
        return _HEADER_SIZES[min(self.raw[25], 4)]

    @property
    def count(self) -> int:
        return self["count"] if self["minor_version"] >= 4 else self["legacy_count"]

    @property
    def compressed(self) -> bool:
        return self["format"] & 0xC0 == COMPRESSED

    @property
    def point_format(self) -> int:
        return self["format"] & 0x3F


@dataclass(frozen=True)
class Record:
    """A variable-length record, before the points."""

    head: bytes
    body: bytes

    @classmethod
    def new(cls, key: Key, description: bytes) -> "Record":
        return cls(struct.pack("<2x16sH2x32s", *key, description), b"")

    @property
    def key(self) -> Key:
        return _key(self.head)

    def __bytes__(self) -> bytes:
        return self.head[:20] + struct.pack("<H", len(self.body)) + self.head[22:] + self.body


@dataclass(frozen=True)
class ExtendedRecord:
    """Where a record lies after the points. It may hold gigabytes of waveforms."""

    key: Key
    span: range

    @property
    def body(self) -> range:
        return self.span[_EXTENDED_RECORD_HEADER:]


@dataclass(frozen=True)
class Container:
    """
    Attributes:
        gap: the bytes between the records and the points.
        tail: the parts of the file after the points that a copy takes along.
    """

    header: Header
    records: list[Record]
    gap: bytes
    extended: list[ExtendedRecord]
    tail: list[range]

    def find(self, key: Key) -> list[Record]:
        return [record for record in self.records if record.key == key]

    def without(self, keys: Iterable[Key]) -> "Container":
        """Leaves out the records of these kinds, before and after the points."""
        keys, tail = set(keys), self.tail
        for gone in (record.span for record in self.extended if record.key in keys):
            parts = [
                (s[: max(gone.start - s.start, 0)], s[max(gone.stop - s.start, 0) :]) for s in tail
            ]
            tail = [part for pair in parts for part in pair if part]
        records = [record for record in self.records if record.key not in keys]
        extended = [record for record in self.extended if record.key not in keys]
        return replace(self, records=records, extended=extended, tail=tail)

    def with_record(self, record: Record) -> "Container":
        """Puts a record in the place of the first of its kind, or last, and drops the others."""
        keys = [other.key for other in self.records]
        place = keys.index(record.key) if record.key in keys else len(keys)
        rest = self.without([record.key])
        return replace(rest, records=[*rest.records[:place], record, *rest.records[place:]])

    def moved(self, position: int, tail_start: int) -> int:
        """Where a position in the tail comes to lie if the tail is written from `tail_start`."""
        return tail_start + sum(len(span[: max(position - span.start, 0)]) for span in self.tail)

    def front(self, tail_start: int = 0) -> bytes:
        """The bytes before the points, for a file whose tail starts at `tail_start`."""
        header, records = Header(self.header.raw), b"".join(map(bytes, self.records))
        header["record_count"] = len(self.records)
        header["points_start"] = len(header.raw) + len(records) + len(self.gap)
        if any(header["waveforms_start"] in span for span in self.tail):
            header["waveforms_start"] = self.moved(header["waveforms_start"], tail_start)
        if header["extended_count"]:
            header["extended_count"] = len(self.extended)
            first = self.extended and self.moved(self.extended[0].span.start, tail_start)
            header["extended_start"] = first or 0
        return bytes(header.raw) + records + self.gap


def read_container(stream: BinaryIO, size: int) -> Container:
    """Holds every count and position to the file's size before it is used."""
    start = stream.read(_HEADER_SIZES[-1])
    if start[:4] != b"LASF":
        raise FileFormatError("not a LAS file: it doesn't start with 'LASF'")
    header = Header(start)
    if size < _HEADER_SIZES[0] or size < header.smallest_size:
        raise FileFormatError(f"truncated: the file ends in its header, after {size} bytes")
    header_size, points_start = header["header_size"], header["points_start"]
    count = header["record_count"]
    promise = FileFormatError(
        f"truncated or corrupt: the header of {header_size} bytes promises {count} records and "
        f"then points at byte {points_start}, in a file of {size} bytes"
    )
    fits = header_size + count * _RECORD_HEADER <= points_start <= size
    if not fits or header_size < header.smallest_size:
        raise promise
    if max(count, header["extended_count"]) > _MOST_RECORDS:
        raise FileFormatError(f"corrupt, or past the limit of {_MOST_RECORDS:,} records")
    scales, offsets = header["scales"], header["offsets"]
    if not (np.isfinite([scales, offsets]).all() and scales.all()):
        raise FileFormatError(f"corrupt header: scales {scales}, offsets {offsets}")

    stream.seek(0)
    header, records = Header(stream.read(header_size)), []
    for _ in range(count):
        head = stream.read(_RECORD_HEADER)
        length = int.from_bytes(head[20:22], "little")
        if len(head) < _RECORD_HEADER or stream.tell() + length > points_start:
            raise promise
        records.append(Record(head, stream.read(length)))
    gap = stream.read(points_start - stream.tell())
    extended = _extended_records(stream, header, size)

    if header.compressed:
        starts = [header["waveforms_start"], *(record.span.start for record in extended[:1])]
        end = min((start for start in starts if points_start < start < size), default=size)
    else:
        end = points_start + header.count * header["point_size"]
    return Container(header, records, gap, extended, [range(end, max(end, size))])


def _extended_records(stream: BinaryIO, header: Header, size: int) -> list[ExtendedRecord]:
    records, position = [], header["extended_start"]
    for number in range(header["extended_count"]):
        stream.seek(min(position, size))
        head = stream.read(_EXTENDED_RECORD_HEADER)
        end = position + _EXTENDED_RECORD_HEADER + int.from_bytes(head[20:28], "little")
        if end > size:
            raise FileFormatError(
                f"truncated: extended record {number + 1} ends at byte {end} of {size}"
            )
        records.append(ExtendedRecord(_key(head), range(position, end)))
        position = end
    return records


def _key(head: bytes) -> Key:
    return head[2:18].partition(b"\0")[0], int.from_bytes(head[18:20], "little")
