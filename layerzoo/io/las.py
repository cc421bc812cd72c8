"""LAS and LAZ, through laspy and lazrs."""

import copy
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import laspy
import lazrs
import numpy as np

from layerzoo.io.cloud import FileFormatError, PointCloud, find_name, scalar_columns

_BLOCK_POINTS = 1_000_000  # A multiple of the usual LAZ chunk, so that every thread has work.
_SMALLEST_HEADER, _RECORD_HEADER, _EXTENDED_RECORD_HEADER = 227, 54, 60
_LONGEST_NAME = 32
_INT32_MAX = 2**31 - 1
_FIRST_PROCESS = os.getpid()


def read(path: Path) -> PointCloud:
    size = path.stat().st_size
    with path.open("rb") as stream, _library_errors():
        _check_records(stream, size)
        reader = laspy.open(stream, closefd=False, laz_backend=_backend())
        header = reader.header
        _check_point_count(stream, header, size)
        parts = [part.array for part in reader.chunk_iterator(_BLOCK_POINTS)]
    array = np.concatenate([np.empty(0, header.point_format.dtype()), *parts])
    del parts
    record = laspy.ScaleAwarePointRecord(array, header.point_format, header.scales, header.offsets)
    points = np.empty((len(array), 3))
    for axis, name in enumerate("XYZ"):
        points[:, axis] = array[name] * header.scales[axis] + header.offsets[axis]
    names = list(header.point_format.dimension_names)[3:]
    return PointCloud(points, {name: np.asarray(record[name]) for name in names}, source=header)


def write(stream: BinaryIO, cloud: PointCloud, suffix: str) -> None:
    broken = np.flatnonzero(~np.isfinite(cloud.points).all(axis=1))
    if len(broken):
        raise FileFormatError(f"point {broken[0] + 1} is not finite, which LAS can't hold")
    from_las = isinstance(cloud.source, laspy.LasHeader)
    header = _header_like(cloud.source) if from_las else _new_header(cloud)
    columns = _declare_fields(header, cloud.fields)
    with (
        _library_errors(),
        laspy.LasWriter(
            stream,
            header,
            do_compress=suffix == ".laz",
            laz_backend=_backend(),
            closefd=False,
            encoding_errors="ignore",
        ) as writer,
    ):
        for start in range(0, len(cloud), _BLOCK_POINTS):
            rows = slice(start, start + _BLOCK_POINTS)
            stored = _quantise(cloud.points[rows], header)
            record = laspy.ScaleAwarePointRecord.zeros(len(stored), header=header)
            for axis, name in enumerate("XYZ"):
                record.array[name] = stored[:, axis]
            for name, values in columns.items():
                _store(record, name, values[rows])
            writer.write_points(record)
        if header.evlrs:
            writer.write_evlrs(header.evlrs)


def _backend() -> tuple[laspy.LazBackend, ...]:
    """lazrs's threads don't survive a fork: a data loader's worker would wait for them forever."""
    if os.getpid() != _FIRST_PROCESS:
        return (laspy.LazBackend.Lazrs,)
    return laspy.LazBackend.LazrsParallel, laspy.LazBackend.Lazrs


@contextmanager
def _library_errors() -> Iterator[None]:
    try:
        yield
    except (laspy.LaspyException, lazrs.LazrsError, struct.error, OverflowError) as error:
        raise FileFormatError(f"truncated, corrupt or unsupported: {error}") from error
    except BaseException as error:
        # A panic in lazrs arrives as a class that can't be imported and isn't an Exception.
        if type(error).__name__ == "PanicException":
            raise FileFormatError(f"the compressed points are corrupt: {error}") from error
        raise


def _unpack(stream: BinaryIO, offset: int, layout: str) -> tuple[int, ...]:
    stream.seek(offset)
    return struct.unpack(layout, stream.read(struct.calcsize(layout)))


def _check_records(stream: BinaryIO, size: int) -> None:
    """Holds the variable-length records to the file's size, which laspy would take on trust."""
    if stream.read(4) != b"LASF":
        raise FileFormatError("not a LAS file: it doesn't start with 'LASF'")
    if size < _SMALLEST_HEADER:
        raise FileFormatError(f"truncated: the file ends in its header, after {size} bytes")
    (minor,) = _unpack(stream, 25, "B")
    header_size, points_start, records = _unpack(stream, 94, "<HII")
    if not header_size + records * _RECORD_HEADER <= points_start <= size:
        raise FileFormatError(
            f"truncated or corrupt: the header promises {records} records and then points "
            f"at byte {points_start}, in a file of {size} bytes"
        )
    position, extended = _unpack(stream, 235, "<QI") if minor >= 4 else (0, 0)
    for number in range(extended):
        end = position + _EXTENDED_RECORD_HEADER
        if end <= size:
            end += _unpack(stream, position + 20, "<Q")[0]
        if end > size:
            raise FileFormatError(
                f"truncated: extended record {number + 1} ends at byte {end} of {size}"
            )
        position = end
    stream.seek(0)


def _check_point_count(stream: BinaryIO, header: laspy.LasHeader, size: int) -> None:
    if not (np.isfinite([header.scales, header.offsets]).all() and header.scales.all()):
        raise FileFormatError(f"corrupt header: scales {header.scales}, offsets {header.offsets}")
    start = header.offset_to_point_data
    if not header.are_points_compressed:
        end = header.start_of_first_evlr if header.evlrs else size
        room, rest = divmod(end - start, header.point_format.size)
        # Waveforms may follow the points, and bytes that make no whole points are padding.
        fewest = 0 if rest or header.start_of_waveform_data_packet_record else room
    elif header.point_count:
        chunks = _chunk_capacities(stream, header, size)
        room, fewest = sum(chunks), sum(chunks[:-1])
    else:
        room = fewest = 0
    if header.point_count < fewest:
        raise FileFormatError(
            f"corrupt header: it counts {header.point_count} points, "
            f"but the file holds at least {fewest}"
        )
    if header.point_count > room:
        raise FileFormatError(
            f"truncated: the header promises {header.point_count} points, "
            f"but the file has room for {room}"
        )
    stream.seek(start)


def _chunk_capacities(stream: BinaryIO, header: laspy.LasHeader, size: int) -> list[int]:
    """Checks the table of chunks, from which lazrs sizes its buffers, and lists their points."""
    start = header.offset_to_point_data
    (table,) = _unpack(stream, start, "<q")
    if table == -1:  # A writer that couldn't seek puts the position last.
        (table,) = _unpack(stream, size - 8, "<q")
    if not start < table <= size - 8:
        raise FileFormatError(
            f"truncated: the table of chunks should be at byte {table}, in a file of {size} bytes"
        )
    descriptions = header.vlrs.get("LasZipVlr")
    (count,) = _unpack(stream, table + 4, "<I")
    if not descriptions or count > size // header.point_format.size:
        raise FileFormatError(f"the table of chunks at byte {table} is corrupt")
    stream.seek(start)
    chunks = lazrs.read_chunk_table(stream, lazrs.LazVlr(descriptions[0].record_data))
    if sum(length for _, length in chunks) > table - start:
        raise FileFormatError(f"the table of chunks at byte {table} is corrupt")
    return [points for points, _ in chunks]


def _header_like(source: laspy.LasHeader) -> laspy.LasHeader:
    header = copy.deepcopy(source)
    if header.version.minor == 0:  # laspy writes 1.1 and later; the layout is the same.
        header.version = laspy.header.Version(1, 1)
    # A COPC index holds byte positions, which a rewritten file doesn't keep.
    for records in (header.vlrs, header.evlrs or []):
        records[:] = [record for record in records if record.user_id != "copc"]
    return header


def _new_header(cloud: PointCloud) -> laspy.LasHeader:
    has_colors = all(cloud.field_name(channel) for channel in ("red", "green", "blue"))
    header = laspy.LasHeader(version="1.4", point_format=7 if has_colors else 6)
    header.generating_software = "layerzoo"
    header.global_encoding.wkt = True  # Required of point formats 6 and up.
    if len(cloud):
        low, high = cloud.points.min(axis=0), cloud.points.max(axis=0)
        header.offsets = np.round(low / 2 + high / 2)
        reach = max(np.abs([low, high] - header.offsets).max(), 1.0)
        header.scales = np.full(3, 10.0 ** np.ceil(np.log10(reach / (_INT32_MAX - 1))))
    return header


def _declare_fields(
    header: laspy.LasHeader, fields: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Gives the header a dimension for each field, and returns the values by dimension."""
    dropped = [n for n in header.point_format.extra_dimension_names if not find_name(n, fields)]
    if dropped:
        header.remove_extra_dims(dropped)
    known = list(header.point_format.dimension_names)[3:]
    columns: dict[str, np.ndarray] = {}
    new = {}
    for name, values in fields.items():
        if values.dtype.kind not in "biuf":
            raise FileFormatError(f"LAS holds only numbers, but field {name!r} is {values.dtype}")
        dimension = find_name(name, known)
        if dimension and dimension not in columns:
            columns[dimension] = values
        else:
            new[name] = values
    for name, values in scalar_columns(new).items():
        if not name.isascii() or not 0 < len(name) <= _LONGEST_NAME:
            raise FileFormatError(f"LAS needs a name of 1 to 32 ASCII characters, not {name!r}")
        dtype = {"b1": "u1", "f2": "f4"}.get(values.dtype.str[1:], values.dtype.str[1:])
        header.add_extra_dim(laspy.ExtraBytesParams(name, dtype))
        columns[name] = values
    return columns


def _quantise(points: np.ndarray, header: laspy.LasHeader) -> np.ndarray:
    stored = np.round((points - header.offsets) / header.scales)
    if stored.min() < -_INT32_MAX - 1 or stored.max() > _INT32_MAX:
        raise FileFormatError(
            f"the points have left the range of the file's scales {header.scales} and offsets "
            f"{header.offsets}; write PointCloud(cloud.points, cloud.fields) to get new ones"
        )
    return stored


def _store(record: laspy.ScaleAwarePointRecord, name: str, values: np.ndarray) -> None:
    dimension = record.point_format.dimension_by_name(name)
    if dimension.is_scaled:
        values = (values - dimension.offsets) / dimension.scales
        if dimension.kind != laspy.DimensionKind.FloatingPoint:
            values = np.round(values)
    if dimension.kind != laspy.DimensionKind.FloatingPoint:
        # A dimension of several numbers reports no limits of its own.
        limits = np.iinfo(dimension.dtype.base) if dimension.num_elements > 1 else dimension
        low, high = limits.min, limits.max
        wrong = (values < low) | (values > high)
        if values.dtype.kind == "f":
            wrong |= values != np.round(values)
        if wrong.any():
            raise FileFormatError(
                f"field {name!r} of LAS point format {record.point_format.id} holds whole "
                f"numbers from {low} to {high}, so it can't hold {values[wrong][0]}; "
                "use a field of another name"
            )
    if dimension.kind == laspy.DimensionKind.BitField:
        record[name] = values.astype(np.uint8)
    else:
        record.array[name] = values
