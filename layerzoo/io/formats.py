"""Chooses a format by the file's extension."""

import importlib
import io
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType

import numpy as np
from numpy.typing import ArrayLike

from layerzoo.atomic import atomic_write
from layerzoo.io.cloud import FileFormatError, PointCloud
from layerzoo.io.streaming import Scan, Wanted, is_wanted

# A format's module is imported on first use, along with its library. It has `read(path)`, and
# may have the following. The last two return None for a file that has to be read whole.
#   read_fields(path, wanted), in place of `read`, if it saves work to know them
#   write(stream, cloud, suffix)
#   scan(path, wanted, size) -> Scan
#   copy(path, suffix, samples) -> Copy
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
CHUNK_POINTS = 1_600_000  # 32 of LAZ's usual chunks, so that up to 32 threads have equal work.
_SAMPLE_POINTS = 1000


@dataclass(frozen=True, eq=False)
class FileInfo:
    """What a file's start says about it.

    Attributes:
        count: the number of points, or None for delimited text, which doesn't say.
        fields: name to dtype, which has a shape where a point has several values.
        bounds: the lowest and highest x, y and z, (2, 3), as a LAS header claims them; else None.
    """

    count: int | None
    fields: dict[str, np.dtype]
    bounds: np.ndarray | None


def can_read(path: str | os.PathLike[str]) -> bool:
    """Says whether `read` knows the path's extension."""
    return Path(path).suffix.lower() in _MODULES


def can_write(path: str | os.PathLike[str]) -> bool:
    """Says whether `write` knows the path's extension."""
    return Path(path).suffix.lower() in _WRITABLE


def read(path: str | os.PathLike[str], *, fields: Iterable[str] | None = None) -> PointCloud:
    """Reads a point cloud or mesh in the format that the extension names.

    Args:
        fields: the fields to keep, in any case, or None for all. The file may lack some.

    Raises:
        FileFormatError: the file is corrupt, truncated or ambiguous, or of an unknown format.
        OSError: it can't be opened.
    """
    path, wanted = Path(path), _wanted(fields)
    with naming(path):
        module = reader(path)
        if hasattr(module, "read_fields"):
            return module.read_fields(path, wanted)
        return _chosen(module.read(path), wanted)


def read_chunks(
    path: str | os.PathLike[str], *, fields: Iterable[str] | None = None, size: int = CHUNK_POINTS
) -> Iterator[PointCloud]:
    """Yields what `read` gives, without faces, in file order and at most `size` points at a time.

    A fault is raised when the reading reaches it. In delimited text each chunk has its own dtypes.
    """
    if size < 1:
        raise ValueError(f"size must be at least 1, got {size}")
    return _chunks(Path(path), _wanted(fields), size)


def describe(path: str | os.PathLike[str]) -> FileInfo:
    """Tells a file's size and fields, from its start where the format allows."""
    path = Path(path)
    with naming(path):
        scan = _scan(path, None, _SAMPLE_POINTS)
        first = next(scan.chunks)
    fields = {name: np.dtype((v.dtype, v.shape[1:])) for name, v in first.fields.items()}
    return FileInfo(scan.count, fields, scan.bounds)


def write(path: str | os.PathLike[str], cloud: PointCloud) -> None:
    """Writes a cloud in the format that the extension names. A failure leaves `path` as it was.

    Raises:
        FileFormatError: the format can't be written, or can't hold one of the values.
    """
    path = Path(path)
    if not isinstance(cloud, PointCloud):
        raise TypeError(f"cloud must be a PointCloud, got {type(cloud).__name__}")
    with naming(path):
        module = writer(path)
        cloud = replace(cloud)  # Checks the shapes again: a cloud is mutable.
        with atomic_write(path) as stream:
            module.write(stream, cloud, path.suffix.lower())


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
    with naming(path):
        writer(path).write(io.BytesIO(), sample, path.suffix.lower())


def reader(path: Path) -> ModuleType:
    size = path.stat().st_size
    if not can_read(path):
        raise FileFormatError(f"unknown extension; these can be read: {' '.join(_MODULES)}")
    if size == 0:
        raise FileFormatError("the file is empty")
    return _module(path)


def writer(path: Path) -> ModuleType:
    if not can_write(path):
        raise FileFormatError(f"this extension can't be written; these can: {' '.join(_WRITABLE)}")
    return _module(path)


def streamed(path: Path, wanted: Wanted, size: int) -> Scan | None:
    module = reader(path)
    return module.scan(path, wanted, size) if hasattr(module, "scan") else None


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Puts the file's name before every complaint about its contents, a library's included."""
    try:
        yield
    except ValueError as error:
        raise FileFormatError(f"{path}: {error}") from error


def _module(path: Path) -> ModuleType:
    return importlib.import_module(f"layerzoo.io.{_MODULES[path.suffix.lower()]}")


def _wanted(fields: Iterable[str] | None) -> Wanted:
    if isinstance(fields, str):
        fields = [fields]
    return None if fields is None else {name.lower() for name in fields}


def _chosen(cloud: PointCloud, wanted: Wanted) -> PointCloud:
    cloud.fields = {name: v for name, v in cloud.fields.items() if is_wanted(name, wanted)}
    return cloud


def _scan(path: Path, wanted: Wanted, size: int) -> Scan:
    if scan := streamed(path, wanted, size):
        return scan
    cloud = reader(path).read(path)
    return Scan(iter([cloud]), len(cloud))


def _chunks(path: Path, wanted: Wanted, size: int) -> Iterator[PointCloud]:
    with naming(path):
        for cloud in _scan(path, wanted, size).chunks:
            fields = _chosen(cloud, wanted).fields
            for start in range(0, len(cloud), size):
                rows = slice(start, start + size)
                yield PointCloud(cloud.points[rows], {k: v[rows] for k, v in fields.items()})
