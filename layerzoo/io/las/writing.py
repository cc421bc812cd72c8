"""Writes a cloud as LAS or LAZ."""

import io
from typing import BinaryIO

import laspy
import numpy as np

from layerzoo.io.cloud import FileFormatError, PointCloud, find_name, scalar_columns
from layerzoo.io.las import reading
from layerzoo.io.las.container import Header
from layerzoo.io.las.extra_bytes import Extra
from layerzoo.io.las.output import Output, container_for
from layerzoo.io.las.points import PointLayout

_INT32_MAX = 2**31 - 1
_COLOURS = ("red", "green", "blue")


def write(stream: BinaryIO, cloud: PointCloud, suffix: str) -> None:
    broken = np.flatnonzero(~np.isfinite(cloud.points).all(axis=1))
    if len(broken):
        raise FileFormatError(f"point {broken[0] + 1} is not finite, which LAS can't hold")
    if isinstance(cloud.source, reading.LasFile):
        file = cloud.source
    elif isinstance(cloud.source, laspy.LasHeader):
        file = _empty_file(cloud.source)
    else:
        file, cloud = _empty_file(_new_header(cloud)), _by_las_conventions(cloud)
    layout, columns = _declare_fields(file.layout, cloud.fields)
    container = container_for(file, layout, suffix == ".laz")
    header, output = container.header, Output(stream, container, layout)

    returns, corners = np.zeros(16, np.int64), []
    size = output.block_size(reading.BLOCK_POINTS)
    for start in range(0, len(cloud), size):
        stored = _quantise(cloud.points[start : start + size], header)
        rows = np.zeros((len(stored), layout.size), np.uint8)
        rows[:, :12].view("<i4")[:] = stored
        for name, values in columns.items():
            layout.set(rows, name, values[start : start + size])
        output.add(rows)
        returns += np.bincount(layout.get(rows, "return_number"), minlength=16)
        corners += [stored.min(axis=0), stored.max(axis=0)]
    _set_totals(header, returns, np.reshape(corners, (-1, 3)))
    base = file.container.tail[0].start
    output.add_tail(file.tail[span.start - base : span.stop - base] for span in container.tail)
    output.finish()


def _empty_file(header: laspy.LasHeader) -> reading.LasFile:
    buffer = io.BytesIO()
    with laspy.LasWriter(buffer, header, do_compress=False, closefd=False) as writer:
        if header.evlrs:
            writer.write_evlrs(header.evlrs)
    file = reading.open_file(buffer)
    tail = buffer.getvalue()[file.container.tail[0].start :]
    return reading.LasFile(file.container, file.layout, [], tail)


def _new_header(cloud: PointCloud) -> laspy.LasHeader:
    has_colors = all(map(cloud.field_name, _COLOURS))
    header = laspy.LasHeader(version="1.4", point_format=7 if has_colors else 6)
    header.generating_software = "layerzoo"
    header.global_encoding.wkt = True  # Required of point formats 6 and up.
    if len(cloud):
        low, high = cloud.points.min(axis=0), cloud.points.max(axis=0)
        header.offsets = np.round(low / 2 + high / 2)
        reach = max(np.abs([low, high] - header.offsets).max(), 1.0)
        header.scales = np.full(3, 10.0 ** np.ceil(np.log10(reach / (_INT32_MAX - 1))))
    return header


def _by_las_conventions(cloud: PointCloud) -> PointCloud:
    """In LAS, returns count from 1 and colours have 16 bits."""
    fields = dict(cloud.fields)
    number = cloud.field_name("return_number") or "return_number"
    fields.setdefault(number, np.ones(len(cloud), np.uint8))
    fields.setdefault(cloud.field_name("number_of_returns") or "number_of_returns", fields[number])

    colours = {name: fields[name] for name in map(cloud.field_name, _COLOURS) if name}
    numbers = all(v.dtype.kind in "iuf" and v.dtype != np.uint16 for v in colours.values())
    if len(colours) == 3 and numbers and len(cloud):
        brightest = max(values.max() for values in colours.values())
        if brightest <= 1 and all(values.dtype.kind == "f" for values in colours.values()):
            fields |= {name: np.round(v.astype("f8") * 65535) for name, v in colours.items()}
        elif brightest <= 255:
            fields |= {name: v.astype("f8") * 257 for name, v in colours.items()}
    return PointCloud(cloud.points, fields)


def _declare_fields(
    old: PointLayout, fields: dict[str, np.ndarray]
) -> tuple[PointLayout, dict[str, np.ndarray]]:
    """Returns a layout with a place for each field, and the values by the names that it uses."""
    columns: dict[str, np.ndarray] = {}
    new = {}
    for name, values in fields.items():
        if values.dtype.kind not in "biuf":
            raise FileFormatError(f"LAS holds only numbers, but field {name!r} is {values.dtype}")
        known = find_name(name, old.names)
        if known is not None and known not in columns:
            columns[known] = values
        else:
            new[name] = values
    extras = []
    for extra in (extra for extra in old.extras if extra.name in columns):
        values = columns[extra.name]
        if extra.encode(values) is not None:
            extras.append(extra)
        elif values.ndim == 1:
            extras.append(extra.retyped(values.dtype))
        else:
            new[extra.name] = columns.pop(extra.name)
    for name, values in scalar_columns(new).items():
        if name in columns:
            raise FileFormatError(f"two columns would be named {name!r}; rename the field")
        extras.append(Extra.new(name, values.dtype))
        columns[name] = values
    return PointLayout(old.standard, extras), columns


def _quantise(points: np.ndarray, header: Header) -> np.ndarray:
    scales, offsets = header["scales"], header["offsets"]
    stored = np.round((points - offsets) / scales)
    if stored.min() < -_INT32_MAX - 1 or stored.max() > _INT32_MAX:
        raise FileFormatError(
            f"the points have left the range of the file's scales {scales} and offsets "
            f"{offsets}; write PointCloud(cloud.points, cloud.fields) to get new ones"
        )
    return stored


def _set_totals(header: Header, returns: np.ndarray, corners: np.ndarray) -> None:
    header.set_counts(returns)
    if len(corners):
        box = corners * header["scales"] + header["offsets"]
        header["extent"] = np.column_stack([box.max(axis=0), box.min(axis=0)])
