"""Reads LAS and LAZ."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

import laspy
import numpy as np

from layerzoo.io.cloud import FileFormatError, PointCloud
from layerzoo.io.las import extra_bytes, laz
from layerzoo.io.las.container import Container, read_container
from layerzoo.io.las.points import PointLayout
from layerzoo.io.streaming import Scan, Wanted, is_wanted, read_exactly, read_span, steps

BLOCK_POINTS = 1_600_000  # 32 of LAZ's usual chunks, so that up to 32 threads have equal work.
_CACHED_POINTS = 2**14


@dataclass(frozen=True)
class LasFile:
    """A checked file. As a cloud's `source` it holds the bytes after the points, from `tail`."""

    container: Container
    layout: PointLayout
    chunks: laz.ChunkTable
    tail: bytes = b""

    @property
    def point_format(self) -> laspy.PointFormat:
        return self.layout.standard

    def rows(
        self, stream: BinaryIO, counts: Iterable[int], wanted: Wanted = None
    ) -> Iterator[np.ndarray]:
        """Yields so many points each time, as uint8 (points, bytes)."""
        header, layout = self.container.header, self.layout
        if not header.count:
            return
        if header.compressed:
            extras = any(is_wanted(extra.name, wanted) for extra in layout.extras)
            layers = None if wanted is None else laz.layers(wanted, extras)
            yield from laz.decompress(stream, self.container, self.chunks, counts, layers)
            return
        stream.seek(header["points_start"])
        for count in counts:
            data = bytearray(read_exactly(stream, count * layout.size))
            yield np.frombuffer(data, np.uint8).reshape(count, layout.size)

    def cloud(self, rows: np.ndarray, wanted: Wanted) -> PointCloud:
        header, layout = self.container.header, self.layout
        scales, offsets = header["scales"], header["offsets"]
        points, stored = np.empty((len(rows), 3)), rows[:, :12].view("<i4")
        # By columns, as NumPy's loops over three numbers are slow, and in parts that stay cached.
        for start in range(0, len(rows), _CACHED_POINTS):
            part = slice(start, start + _CACHED_POINTS)
            for axis in range(3):
                points[part, axis] = stored[part, axis] * scales[axis] + offsets[axis]
        names = (name for name in layout.names if is_wanted(name, wanted))
        return PointCloud(points, {name: layout.get(rows, name) for name in names})


def open_file(stream: BinaryIO) -> LasFile:
    size = stream.seek(0, os.SEEK_END)
    stream.seek(0)
    container = read_container(stream, size)
    header = container.header
    if header.point_format not in laspy.supported_point_formats():
        raise FileFormatError(f"corrupt or unsupported: point format {header.point_format}")
    standard = laspy.PointFormat(header.point_format)
    if header["point_size"] < standard.size:
        raise FileFormatError(
            f"corrupt header: point format {standard.id} takes {standard.size} bytes, "
            f"not {header['point_size']}"
        )
    bodies = [record.body for record in container.find(extra_bytes.DESCRIPTORS)]
    for record in container.extended:
        if record.key == extra_bytes.DESCRIPTORS:
            bodies.append(b"".join(read_span(stream, record.body)))
    extra_size = header["point_size"] - standard.size
    extras = extra_bytes.parse(bodies, extra_size, standard.dimension_names)
    chunks = laz.read_table(stream, container, size) if header.compressed and header.count else []
    _check_point_count(container, chunks, size)
    return LasFile(container, PointLayout(standard, extras), chunks)


def read_fields(path: Path, wanted: Wanted) -> PointCloud:
    with path.open("rb") as stream:
        file = open_file(stream)
        parts = list(_clouds(stream, file, wanted, BLOCK_POINTS))
        tail = b"".join(read_span(stream, file.container.tail[0]))
    points = np.concatenate([part.points for part in parts])
    names = list(parts[0].fields)
    fields = {name: np.concatenate([part.fields.pop(name) for part in parts]) for name in names}
    return PointCloud(points, fields, source=replace(file, tail=tail))


def scan(path: Path, wanted: Wanted, size: int) -> Scan:
    with path.open("rb") as stream:
        file = open_file(stream)

    def chunks() -> Iterator[PointCloud]:
        with path.open("rb") as stream:
            yield from _clouds(stream, file, wanted, size)

    header = file.container.header
    return Scan(chunks(), header.count, header["extent"].reshape(3, 2).T[::-1])


def _clouds(stream: BinaryIO, file: LasFile, wanted: Wanted, size: int) -> Iterator[PointCloud]:
    # An empty one first, which shows the fields before anything is decompressed.
    yield file.cloud(np.empty((0, file.layout.size), np.uint8), wanted)
    for rows in file.rows(stream, steps(file.container.header.count, size), wanted):
        yield file.cloud(rows, wanted)


def _check_point_count(container: Container, chunks: laz.ChunkTable, size: int) -> None:
    header = container.header
    if header.compressed:
        capacities = [points for points, _ in chunks]
        room, fewest = sum(capacities), sum(capacities[:-1])
    else:
        end = container.extended[0].span.start if container.extended else size
        room, rest = divmod(end - header["points_start"], header["point_size"])
        # Waveforms may follow the points, and bytes that make no whole points are padding.
        fewest = 0 if rest or header["waveforms_start"] else room
    if header.count < fewest:
        raise FileFormatError(
            f"corrupt header: it counts {header.count} points, but the file holds at least {fewest}"
        )
    if header.count > room:
        raise FileFormatError(
            f"truncated: the header promises {header.count} points, "
            f"but the file has room for {room}"
        )
