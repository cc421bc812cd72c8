"""Writes that either finish or leave the destination as it was."""

import hashlib
import os
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yields a hidden sibling of `path`, which takes its place if the block ends without error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{_tag(path)}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def remove_leftovers(paths: Iterable[Path]) -> None:
    """Deletes what killed writes of these paths left. Nobody may be writing them now."""
    tags = defaultdict(set)
    for path in paths:
        tags[path.parent].add(_tag(path))
    for folder, wanted in tags.items():
        for partial in folder.glob(".*.partial"):
            if partial.name.split(".")[1] in wanted:
                partial.unlink(missing_ok=True)


def _tag(path: Path) -> str:
    """Stands for the file's name, which may be too long to add to."""
    return hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]
