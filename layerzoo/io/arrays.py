"""NumPy's .npy and .npz. Nothing is unpickled."""

import io
import math
import shutil
import zipfile
import zlib
from copy import copy as duplicate
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy

from layerzoo.io.cloud import (
    FileFormatError,
    PointCloud,
    find_name,
    from_columns,
    from_table,
    is_words,
)
from layerzoo.io.streaming import Copy, Feed, Samples, Scan, Wanted, overlay, with_room

_POINT_KEYS = ("points", "xyz", "pos", "coord", "coords", "vertices")


@dataclass(frozen=True)
class _Source:
    points_key: str
    other_arrays: dict[str, np.ndarray]


def read(path: Path) -> PointCloud:
    if path.suffix.lower() == ".npy":
        with path.open("rb") as stream:
            return _cloud(_load(stream, path.stat().st_size))

    arrays = _load_archive(path)
    faces = arrays.pop("faces", None)
    keys = [key for wanted in _POINT_KEYS if (key := find_name(wanted, arrays))]
    if len(arrays) == 1:
        keys = list(arrays)
    if "points" in keys or len(keys) == 1:
        key = keys[0]
        cloud = _cloud(arrays.pop(key))
    elif not keys and all(axes := [find_name(axis, arrays) or "" for axis in "xyz"]):
        key = "points"
        cloud = from_columns({axis: arrays.pop(axis) for axis in axes})
    else:
        raise FileFormatError(
            f"can't tell which of the arrays {list(arrays)} holds the points; name it 'points'"
        )
    fields = {name: a for name, a in arrays.items() if a.shape[:1] == (len(cloud),)}
    others = {name: a for name, a in arrays.items() if name not in fields}
    source = _Source(key if key.lower() in _POINT_KEYS else "points", others)
    return PointCloud(cloud.points, cloud.fields | fields, faces, source=source)


def scan(path: Path, wanted: Wanted, size: int) -> Scan | None:
    if path.suffix.lower() != ".npy":
        return None
    with path.open("rb") as stream:
        _check_header(stream, path.stat().st_size)
    mapped = np.load(path, mmap_mode="r")
    _check_shape(mapped)
    # Mapped anew each time, so that the pages that were read don't stay with the process.
    starts = range(0, max(len(mapped), 1), size)
    parts = (np.array(np.load(path, mmap_mode="r")[start : start + size]) for start in starts)
    return Scan(map(_columns, parts), len(mapped))


def write(stream: BinaryIO, cloud: PointCloud, suffix: str) -> None:
    source = cloud.source if isinstance(cloud.source, _Source) else _Source("points", {})
    for name, values in cloud.fields.items():
        if name in (source.points_key, "faces"):
            raise FileFormatError(f"a field can't be named {name!r} in an npz file")
        if values.dtype.hasobject and not is_words(values):
            raise FileFormatError(f"field {name!r} holds Python objects, which need pickling")
    arrays = source.other_arrays | {source.points_key: cloud.points} | cloud.fields
    if cloud.faces is not None:
        arrays["faces"] = cloud.faces
    with zipfile.ZipFile(stream, "w") as archive:
        for name, values in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(
                    member,
                    values.astype(str) if values.dtype.hasobject else values,
                    allow_pickle=False,
                )


def copy(path: Path, suffix: str, samples: Samples) -> Copy | None:
    """Keeps every array that isn't set, with its type, its place and its compression."""
    if path.suffix.lower() != ".npz":
        return None
    cloud = read(path)
    assert isinstance(cloud.source, _Source)
    with zipfile.ZipFile(path) as archive:
        members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
    names = {name: cloud.field_name(name) or name for name in samples}
    inside_points = any(name in cloud.fields and name not in members for name in names.values())
    # An only array holds the points whatever its name, but not once it has company.
    unnamed = cloud.source.points_key not in members and not all(
        find_name(a, members) for a in "xyz"
    )
    if inside_points or unnamed:
        return None
    notes: list[str] = []
    columns = {}
    for name, key in names.items():
        if key not in cloud.fields and (key in members or key.lower() in (*_POINT_KEYS, "faces")):
            raise FileFormatError(f"a field can't be named {key!r} in this npz file")
        columns[key] = with_room(key, cloud.fields.get(key), samples[name], len(cloud), notes)
    count = len(cloud)

    def run(stream: BinaryIO, feed: Feed) -> None:
        for name, values in feed.take(count).items():
            overlay(name, columns[names[name]], values)
        with zipfile.ZipFile(path) as old, zipfile.ZipFile(stream, "w") as new:
            new.comment, new.compression = old.comment, old.infolist()[0].compress_type
            for key in members | columns:
                entry = duplicate(members[key]) if key in members else f"{key}.npy"
                with new.open(entry, "w", force_zip64=True) as member:
                    if key in columns:
                        np.save(member, columns[key], allow_pickle=False)
                    else:
                        with old.open(members[key]) as original:
                            shutil.copyfileobj(original, member)

    return Copy(run, notes)


def _load_archive(path: Path) -> dict[str, np.ndarray]:
    arrays = {}
    with path.open("rb") as stream:
        try:
            with zipfile.ZipFile(stream) as archive:
                for name in archive.namelist():
                    data = archive.read(name)
                    arrays[name.removesuffix(".npy")] = _load(io.BytesIO(data), len(data), name)
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError) as error:
            raise FileFormatError(f"truncated or corrupt archive: {error}") from error
    return arrays


def _load(stream: BinaryIO, size: int, name: str = "the array") -> np.ndarray:
    _check_header(stream, size, name)
    stream.seek(0)
    return npy.read_array(stream, allow_pickle=False)


def _check_header(stream: BinaryIO, size: int, name: str = "the array") -> None:
    try:
        first_version = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
        shape, _, dtype = read_header(stream)
    except (ValueError, SyntaxError, TokenError, TypeError) as error:
        raise FileFormatError(f"{name} has no valid NumPy header: {error}") from error
    if dtype.hasobject:
        raise FileFormatError(f"{name} holds pickled Python objects; save plain arrays instead")
    needed, present = math.prod(shape) * dtype.itemsize, size - stream.tell()
    if needed > present:
        raise FileFormatError(
            f"truncated: {name} of shape {shape} takes {needed} bytes, but {present} follow"
        )


def _cloud(array: np.ndarray) -> PointCloud:
    _check_shape(array)
    return _columns(array)


def _columns(array: np.ndarray) -> PointCloud:
    if array.dtype.names:
        return from_columns({name: array[name] for name in array.dtype.names})
    return from_table(array)


def _check_shape(array: np.ndarray) -> None:
    if array.dtype.names and array.ndim == 1:
        return
    if array.ndim != 2 or array.shape[1] < 3 or array.dtype.kind not in "iuf":
        raise FileFormatError(
            f"expected numbers of shape (N, 3 or more), got {array.dtype} {array.shape}"
        )
    rows, columns = array.shape
    if (rows == 3 and columns > 3) or columns > max(rows, 32):
        raise FileFormatError(
            f"shape {array.shape} may have its points in rows or in columns; "
            "save one point a row, or an npz file with (N, 3) 'points'"
        )
