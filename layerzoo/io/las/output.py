"""Puts a LAS or LAZ file together around its points."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import BinaryIO

import numpy as np

from layerzoo.io.cloud import FileFormatError
from layerzoo.io.las import extra_bytes, laz
from layerzoo.io.las.container import COMPRESSED, Container, Header, Record
from layerzoo.io.las.extra_bytes import DESCRIPTORS
from layerzoo.io.las.points import PointLayout
from layerzoo.io.las.reading import LasFile

# A COPC index holds the positions of the chunks.
COPC_INFO, COPC_HIERARCHY = (b"copc", 1), (b"copc", 1000)


def container_for(
    file: LasFile, layout: PointLayout, compressed: bool, keep_index: bool = False
) -> Container:
    """The file's container, changed only as far as the new points need it."""
    container = replace(file.container, header=Header(file.container.header.raw))
    if not keep_index:
        container = container.without([COPC_INFO, COPC_HIERARCHY])
    if layout.extras != file.layout.extras:
        first = [*container.find(DESCRIPTORS), Record.new(DESCRIPTORS, b"Extra Bytes Record")][0]
        body = extra_bytes.compose(layout.extras)
        container = container.with_record(replace(first, body=body))
        if not body:
            container = container.without([DESCRIPTORS])
    if layout.size > 0xFFFF:
        raise FileFormatError(f"a LAS point holds at most 65,535 bytes, not {layout.size:,}")
    header = container.header
    header["point_size"] = layout.size
    if compressed != header.compressed:
        header["format"] = header.point_format | COMPRESSED * compressed
    if compressed:
        extra_size = layout.size - layout.standard.size
        return container.with_record(laz.description_for(container, extra_size, keep_index))
    return container.without([laz.DESCRIPTION] if file.container.header.compressed else [])


class Output:
    """Takes the points in blocks, and then the tail. `container` may change until `finish`."""

    def __init__(self, stream: BinaryIO, container: Container, layout: PointLayout) -> None:
        self.container = container
        self._stream, self._layout, self._declared = stream, layout, list(layout.extras)
        stream.write(container.front())
        self.points_start = stream.tell()
        self.compressor = None
        if container.header.compressed:
            description = container.find(laz.DESCRIPTION)[0]
            self.compressor = laz.Compressor(stream, description, container.header.point_format)

    def block_size(self, points: int) -> int:
        """The nearest size that all blocks but the last may have."""
        if self.compressor is None:
            return points
        return laz.whole_chunks(points, self.container.find(laz.DESCRIPTION)[0])

    def add(self, rows: np.ndarray, chunk_sizes: Sequence[int] | None = None) -> None:
        if self.compressor is None:
            self._stream.write(rows.reshape(-1).data)
        else:
            self.compressor.add(rows, chunk_sizes)

    def add_tail(self, parts: Iterable[bytes]) -> None:
        if self.compressor is not None:
            self.compressor.finish()
        self.tail_start = self._stream.tell()
        self._stream.writelines(parts)

    def finish(self) -> None:
        front = self.container.front(self.tail_start)
        # The values may have left a range that was declared.
        for before, after in zip(self._declared, self._layout.extras, strict=True):
            if before != after:
                front = front.replace(before.descriptor, after.descriptor)
        self._stream.seek(0)
        self._stream.write(front)
