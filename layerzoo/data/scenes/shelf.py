"""Room for arrays that are written once and may not fit in memory."""

import math
import tempfile
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from io import BufferedRandom
from pathlib import Path

import numpy as np

from layerzoo.errors import UserError

_BYTES_IN_MEMORY = 2**28


@dataclass(frozen=True)
class _OnDisk:
    position: int
    shape: tuple[int, ...]
    dtype: np.dtype


Stored = np.ndarray | _OnDisk


class Shelf:
    """Keeps the first arrays in memory and the rest in a file in `folder`. Threads may share it.

    The file has no name, so nothing stays behind when the process is killed. It is read and not
    mapped, as mapped pages would count as the process's memory.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self._folder, self._room = folder or Path(tempfile.gettempdir()), _BYTES_IN_MEMORY
        self._file: BufferedRandom | None = None
        self._lock = threading.Lock()

    def put(self, array: np.ndarray) -> Stored:
        with self._lock:
            if array.nbytes <= self._room:
                self._room -= array.nbytes
                return array
            try:
                if self._file is None:
                    self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
                position = self._file.seek(0, 2)
                self._file.write(np.ascontiguousarray(array).data)
                self._file.flush()
            except OSError as error:
                raise UserError(
                    f"can't keep its tiles in {self._folder}: {error.strerror}; they need about "
                    "50 bytes a point"
                ) from error
        return _OnDisk(position, array.shape, array.dtype)

    def get(self, stored: Stored) -> np.ndarray:
        if isinstance(stored, np.ndarray):
            return stored
        return self.gather([(stored, 0, stored.shape[0])])

    def gather(self, ranges: Iterable[tuple[Stored, int, int]]) -> np.ndarray:
        """The rows from `start` to `stop` of arrays of one kind, joined."""
        parts = list(ranges)
        like, row = parts[0][0], 0
        result = np.empty((sum(b - a for _, a, b in parts), *like.shape[1:]), like.dtype)
        row_bytes = math.prod(like.shape[1:]) * like.dtype.itemsize
        for stored, start, stop in parts:
            rows = result[row : row + stop - start]
            row += len(rows)
            if isinstance(stored, np.ndarray):
                rows[:] = stored[start:stop]
            elif rows.nbytes:
                assert self._file is not None
                with self._lock:
                    self._file.seek(stored.position + start * row_bytes)
                    self._file.readinto(rows.data)
        return result

    def close(self) -> None:
        with self._lock:
            if self._file is not None:
                self._file.raw.close()  # Without a flush, which a full disk would refuse again.
