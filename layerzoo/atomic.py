"""Writes that either finish or leave the destination as it was."""

import hashlib
import os
import sys
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def atomic_write(path: Path, *, sole_writer: bool = False) -> Iterator[BinaryIO]:
    """Yields a hidden sibling of `path`, which takes its place if the block ends without error.

    A `sole_writer` always takes the same sibling, and so needs no `remove_leftovers`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    name = path.name if sole_writer else f"{_tag(path)}.{uuid.uuid4().hex}"
    partial = path.with_name(f".{name}.partial")
    try:
        with partial.open("wb" if sole_writer else "xb") as stream:
            _lock(stream)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def remove_leftovers(paths: Iterable[Path]) -> None:
    """Deletes what killed writes of these paths left, and spares the writes in progress."""
    tags = defaultdict(set)
    for path in paths:
        tags[path.parent].add(_tag(path))
    for folder, wanted in tags.items():
        for partial in folder.glob(".*.partial"):
            if partial.name.split(".")[1] in wanted:
                with suppress(FileNotFoundError, PermissionError):
                    with partial.open("r+b") as stream:
                        abandoned = _lock(stream)
                    if abandoned:
                        partial.unlink()


def _lock(stream: BinaryIO) -> bool:
    """Locks a file until it is closed. Returns False if someone else has."""
    if sys.platform == "win32":  # There an open file can't be deleted.
        return True
    import fcntl

    try:
        fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # Some network file systems have no locks.
        return not isinstance(error, BlockingIOError)
    return True


def _tag(path: Path) -> str:
    """Stands for the file's name, which may be too long to add to."""
    return hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]
