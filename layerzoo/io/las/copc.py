"""Keeps the index of a cloud-optimised LAZ file true when its chunks change in length."""

import struct
from dataclasses import replace
from itertools import accumulate
from typing import BinaryIO

import numpy as np

from layerzoo.io.las import laz
from layerzoo.io.las.container import Container, ExtendedRecord
from layerzoo.io.las.output import COPC_HIERARCHY as HIERARCHY
from layerzoo.io.las.output import COPC_INFO as INFO
from layerzoo.io.las.output import Output
from layerzoo.io.las.reading import LasFile
from layerzoo.io.streaming import read_span

# An entry leads to a chunk of so many points, or with -1 to another page of entries.
_ENTRY = np.dtype([("key", "<i4", 4), ("start", "<u8"), ("size", "<i4"), ("points", "<i4")])
_ROOT_PAGE = 40  # Within the info record.


def read_index(stream: BinaryIO, file: LasFile) -> np.ndarray | None:
    """The entries of all pages, or None if the file has no index that matches its chunks."""
    container = file.container
    infos, pages = container.find(INFO), _pages(container)
    if len(infos) != 1 or len(pages) != 1 or len(infos[0].body) < _ROOT_PAGE + 8:
        return None
    counts = [points for points, _ in file.chunks]
    if not counts or not all(counts) or sum(counts) != container.header.count:
        return None
    raw = b"".join(read_span(stream, pages[0].body))
    entries = np.frombuffer(raw, _ENTRY, len(raw) // _ENTRY.itemsize).copy()
    starts = _chunk_starts(container.header["points_start"], file.chunks)
    return entries if np.isin(entries["start"][entries["points"] > 0], starts).all() else None


def write_index(stream: BinaryIO, entries: np.ndarray, file: LasFile, output: Output) -> None:
    assert output.compressor is not None
    container, table = output.container, output.compressor.table
    pages = _pages(container)[0].body
    shift = container.moved(pages.start, output.tail_start) - pages.start
    leaves, branches = entries["points"] > 0, entries["points"] < 0
    old_starts = _chunk_starts(file.container.header["points_start"], file.chunks)
    chunks = np.searchsorted(old_starts, entries["start"][leaves])
    entries["start"][leaves] = _chunk_starts(output.points_start, table)[chunks]
    entries["size"][leaves] = np.array([size for _, size in table])[chunks]
    entries["start"][branches] = entries["start"][branches].astype(np.int64) + shift
    stream.seek(pages.start + shift)
    stream.write(entries.tobytes())

    (info,) = container.find(INFO)
    body = bytearray(info.body)
    struct.pack_into("<q", body, _ROOT_PAGE, struct.unpack_from("<q", body, _ROOT_PAGE)[0] + shift)
    output.container = container.with_record(replace(info, body=bytes(body)))


def _pages(container: Container) -> list[ExtendedRecord]:
    return [record for record in container.extended if record.key == HIERARCHY]


def _chunk_starts(points_start: int, table: laz.ChunkTable) -> np.ndarray:
    starts = accumulate((size for _, size in table[:-1]), initial=points_start + 8)
    return np.array(list(starts), np.uint64)
