"""Copies a file with some fields set, and all else as it was."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from layerzoo.atomic import atomic_write
from layerzoo.io import formats, kitti
from layerzoo.io.cloud import FileFormatError
from layerzoo.io.converting import convert
from layerzoo.io.streaming import Copy, Feed, Samples


@dataclass(frozen=True, eq=False)
class CopyPlan:
    """A checked copy of `source` to `target`; `notes` say what it can't keep."""

    source: Path
    target: Path
    fields: Samples
    notes: tuple[str, ...]

    def write(self, chunks: Iterable[Mapping[str, ArrayLike]]) -> None:
        """Makes the copy. A failure, of `chunks` too, leaves `target` as it was.

        Args:
            chunks: the fields' values for all points in file order, in pieces of any length, which
                are drawn as they are needed. A masked entry (`numpy.ma`) keeps the old value; in
                a new field it is 0, or `nan` in delimited text.
        """
        copy = _copy(self.source, self.target, self.fields)
        try:
            with formats.naming(self.target), atomic_write(self.target) as stream:
                feed = Feed(_shielded(chunks), self.fields)
                copy.run(stream, feed)
                feed.finish()
        except _CallersError as carrier:
            raise carrier.error from carrier.error.__cause__


def plan_copy(
    source: str | os.PathLike[str], target: str | os.PathLike[str], fields: Mapping[str, ArrayLike]
) -> CopyPlan:
    """Checks that `source` can be copied to `target` with these fields set. Writes nothing.

    Args:
        fields: for each field to add or replace, the values that may come: every code, or one
            fraction. Their dtype is that of a new field.

    Raises:
        FileFormatError: `source` can't be read, or is `target`, or a value can't be stored.
    """
    source, target = Path(source), Path(target)
    samples = {name: np.ravel(values) for name, values in fields.items()}
    names = [name.lower() for name in samples]
    if not names or len({*names, "x", "y", "z", ""}) != len(names) + 4:
        raise ValueError(f"fields need distinct names other than x, y and z, got {list(samples)}")
    for name, values in samples.items():
        if values.dtype.kind not in "biuf":
            raise ValueError(f"field {name!r} must be numbers, got {values.dtype}")
    return CopyPlan(source, target, samples, tuple(_copy(source, target, samples).notes))


class _CallersError(Exception):
    """Carries an error of the caller's own iterator past the code that blames the file."""

    def __init__(self, error: ValueError) -> None:
        self.error = error


def _shielded(chunks: Iterable[Mapping[str, ArrayLike]]) -> Iterator[Mapping[str, ArrayLike]]:
    try:
        yield from chunks
    except ValueError as error:
        raise _CallersError(error) from error


def _copy(source: Path, target: Path, samples: Samples) -> Copy:
    with formats.naming(source):
        origin = formats.reader(source)
    if origin is kitti and target.suffix.lower() == ".label":
        formats.describe(source)
        with formats.naming(target):
            return kitti.copy_labels(source, samples)
    with formats.naming(target):
        module, suffix = formats.writer(target), target.suffix.lower()
        # The real path, since "new/../a.las" leads to a.las only once "new" has been made.
        real = Path(os.path.realpath(target))
        if real.exists() and real.samefile(source):
            raise FileFormatError(f"it is {source} itself, which a copy never replaces")
    if origin is module and hasattr(module, "copy"):
        formats.describe(source)  # So that its faults come under its own name.
        with formats.naming(target):
            if copy := module.copy(source, suffix, samples):
                return copy
    return convert(source, target, samples)
