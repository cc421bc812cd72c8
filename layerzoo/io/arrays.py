"""NumPy's .npy and .npz. Nothing is unpickled."""

import io
import math
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy

from layerzoo.io.cloud import FileFormatError, PointCloud, find_name, from_columns, from_table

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


def write(stream: BinaryIO, cloud: PointCloud, suffix: str) -> None:
    source = cloud.source if isinstance(cloud.source, _Source) else _Source("points", {})
    for name, values in cloud.fields.items():
        if name in (source.points_key, "faces"):
            raise FileFormatError(f"a field can't be named {name!r} in an npz file")
        if values.dtype.hasobject:
            raise FileFormatError(f"field {name!r} holds Python objects, which need pickling")
    arrays = source.other_arrays | {source.points_key: cloud.points} | cloud.fields
    if cloud.faces is not None:
        arrays["faces"] = cloud.faces
    with zipfile.ZipFile(stream, "w") as archive:
        for name, values in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, values, allow_pickle=False)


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
    stream.seek(0)
    return npy.read_array(stream, allow_pickle=False)


def _cloud(array: np.ndarray) -> PointCloud:
    if array.dtype.names and array.ndim == 1:
        return from_columns({name: array[name] for name in array.dtype.names})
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
    return from_table(array)
