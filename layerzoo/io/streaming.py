"""What the formats share to read and copy a file piece by piece."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
from numpy.typing import ArrayLike

from layerzoo.io.cloud import FileFormatError, PointCloud, fits

# The lower-case names of the fields to read, or None for all.
Wanted = Collection[str] | None
# For each field to set, the values that may come.
Samples = Mapping[str, np.ndarray]

_COPY_BYTES = 1 << 24


@dataclass(frozen=True)
class Scan:
    """A file's points in order. There is at least one chunk, and a chunk may be empty."""

    chunks: Iterator[PointCloud]
    count: int | None = None
    bounds: np.ndarray | None = None


class Feed:
    """The new values of some fields, which arrive in pieces of one length and leave in another."""

    def __init__(self, chunks: Iterable[Mapping[str, ArrayLike]], samples: Samples) -> None:
        self._chunks = iter(chunks)
        self._pending = {name: np.ma.asarray(values[:0]) for name, values in samples.items()}
        self._waiting = self._taken = 0

    def take(self, count: int) -> dict[str, np.ma.MaskedArray]:
        """The values of the next `count` points. Where one is masked, the old value stays."""
        parts = {name: [values[:0]] for name, values in self._pending.items()}
        while count:
            if not self._waiting and not self._refill():
                raise FileFormatError(f"the values end after {self._taken} points, before the file")
            step = min(count, self._waiting)
            for name, values in self._pending.items():
                # A copy, since the caller may fill the same array again.
                parts[name].append(values[:step].copy())
                self._pending[name] = values[step:]
            count, self._waiting = count - step, self._waiting - step
            self._taken += step
        return {name: np.ma.concatenate(pieces) for name, pieces in parts.items()}

    def finish(self) -> None:
        if self._waiting or self._refill():
            raise FileFormatError(f"there are more values than the file's {self._taken} points")

    def _refill(self) -> bool:
        for chunk in self._chunks:
            arrays: dict[str, np.ma.MaskedArray] = {k: np.ma.asarray(v) for k, v in chunk.items()}
            shapes = {name: values.shape for name, values in arrays.items()}
            first = next(iter(shapes.values()), ())
            if len(first) != 1 or shapes != dict.fromkeys(self._pending, first):
                raise FileFormatError(
                    f"each chunk needs equally long rows of {list(self._pending)}, got {shapes}"
                )
            self._pending, self._waiting = arrays, first[0]
            if self._waiting:
                return True
        return False


@dataclass(frozen=True)
class Copy:
    """A format's way to copy one file, and sentences on what that can't keep."""

    run: Callable[[BinaryIO, Feed], None]
    notes: Collection[str] = ()


def is_wanted(name: str, wanted: Wanted) -> bool:
    return wanted is None or name.lower() in wanted


def steps(count: int, size: int) -> list[int]:
    """Cuts `count` into pieces of `size` and a rest; 0 gives one empty piece."""
    return [min(size, count - start) for start in range(0, max(count, 1), size)]


def read_exactly(stream: BinaryIO, size: int) -> bytes:
    data = stream.read(size)
    if len(data) < size:
        raise FileFormatError(f"truncated: the file ends {size - len(data)} bytes early")
    return data


def read_span(stream: BinaryIO, span: range) -> Iterator[bytes]:
    stream.seek(span.start)
    for size in steps(len(span), _COPY_BYTES):
        yield read_exactly(stream, size)


def holds(dtype: np.dtype, values: np.ndarray) -> bool:
    """Says whether a field of `dtype` takes these values. Only floats may be rounded."""
    return dtype.kind == values.dtype.kind == "f" or fits(values, dtype)


def with_room(
    name: str, old: np.ndarray | None, sample: np.ndarray, count: int, notes: list[str]
) -> np.ndarray:
    """A field's `count` old values, or zeros, in a type that takes `sample` too. Notes a change."""
    if old is None:
        return np.zeros(count, sample.dtype)
    if old.ndim != 1 or old.dtype.kind not in "biuf":
        raise FileFormatError(f"field {name!r} holds something other than one number a point")
    if holds(old.dtype, sample):
        return old.copy()
    new = np.result_type(old, sample)
    notes.append(widening(name, old.dtype, new))
    return old.astype(new)


def widening(name: str, old: np.dtype, new: np.dtype) -> str:
    return f"field {name!r} becomes {new.name}, as {old.name} can't hold the new values"


def overlay(name: str, column: np.ndarray, values: np.ma.MaskedArray) -> None:
    """Puts the values that aren't masked into `column`."""
    given = values.compressed()
    if not holds(column.dtype, given):
        raise FileFormatError(
            f"field {name!r} is {column.dtype.name}, which can't hold all the values from "
            f"{given.min()} to {given.max()}"
        )
    column[~np.ma.getmaskarray(values)] = given
