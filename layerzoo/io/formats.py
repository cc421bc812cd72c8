"""Chooses a format by the file's extension."""

import importlib
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import numpy as np
from numpy.typing import ArrayLike

from layerzoo.io.atomic import atomic_write
from layerzoo.io.cloud import FileFormatError, PointCloud

# A format's module has `read(path)` and perhaps `write(stream, cloud, suffix)`. It is imported on
# first use, along with the format's library.
_MODULES = {
    ".bin": "kitti",
    ".csv": "text",
    ".las": "las",
    ".laz": "las",
    ".npy": "arrays",
    ".npz": "arrays",
    ".obj": "obj",
    ".off": "off",
    ".pcd": "pcd",
    ".ply": "ply",
    ".pts": "text",
    ".stl": "stl",
    ".tsv": "text",
    ".txt": "text",
    ".xyz": "text",
}
_WRITABLE = (".csv", ".las", ".laz", ".npz", ".ply", ".pts", ".tsv", ".txt", ".xyz")


def can_read(path: str | os.PathLike[str]) -> bool:
    """Says whether `read` knows the path's extension."""
    return Path(path).suffix.lower() in _MODULES


def can_write(path: str | os.PathLike[str]) -> bool:
    """Says whether `write` knows the path's extension."""
    return Path(path).suffix.lower() in _WRITABLE


def read(path: str | os.PathLike[str]) -> PointCloud:
    """Reads a point cloud or mesh in the format that the extension names.

    Raises:
        FileFormatError: the file is corrupt, truncated or ambiguous, or of an unknown format.
        OSError: it can't be opened.
    """
    path = Path(path)
    with _naming(path):
        size = path.stat().st_size
        if not can_read(path):
            raise FileFormatError(f"unknown extension; these can be read: {' '.join(_MODULES)}")
        if size == 0:
            raise FileFormatError("the file is empty")
        return _module(path).read(path)


def write(path: str | os.PathLike[str], cloud: PointCloud) -> None:
    """Writes a cloud in the format that the extension names. A failure leaves `path` as it was.

    Raises:
        FileFormatError: the format can't be written, or can't hold one of the values.
    """
    path = Path(path)
    if not isinstance(cloud, PointCloud):
        raise TypeError(f"cloud must be a PointCloud, got {type(cloud).__name__}")
    with _naming(path):
        writer = _writer(path)
        cloud = replace(cloud)  # Checks the shapes again: a cloud is mutable.
        with atomic_write(path) as stream:
            writer.write(stream, cloud, path.suffix.lower())


def check_field(
    path: str | os.PathLike[str], cloud: PointCloud, name: str, values: ArrayLike
) -> None:
    """Raises FileFormatError unless `cloud` could go to `path` with each of `values` in a field.

    It writes no file, and takes the same short time for a cloud of any size.
    """
    path, array = Path(path), np.atleast_1d(values)
    if len(cloud) == 0:
        array = array[:0]
    rows = np.zeros(len(array), dtype=np.int64)
    fields = {key: column[rows] for key, column in cloud.fields.items()}
    sample = PointCloud(cloud.points[rows], fields, source=cloud.source).with_field(name, array)
    with _naming(path):
        _writer(path).write(io.BytesIO(), sample, path.suffix.lower())


def _module(path: Path) -> ModuleType:
    return importlib.import_module(f"layerzoo.io.{_MODULES[path.suffix.lower()]}")


def _writer(path: Path) -> ModuleType:
    if not can_write(path):
        raise FileFormatError(f"this extension can't be written; these can: {' '.join(_WRITABLE)}")
    return _module(path)


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    """Puts the file's name before every complaint about its contents, a library's included."""
    try:
        yield
    except ValueError as error:
        raise FileFormatError(f"{path}: {error}") from error
