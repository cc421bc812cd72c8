"""What a scene takes from the chunks of a file."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from layerzoo import io
from layerzoo.errors import UserError

# The grids start at the corner of the first chunk, so every source is cut into the same ones.
CHUNK_POINTS = 1_600_000
# More points than this at (0, 0, 0) are no measurements, but beams without an echo.
_MOST_AT_ORIGIN = 9


def file_chunks(path: Path, needed: Iterable[str], *optional: str) -> Iterator[io.PointCloud]:
    """The file's points with these fields, and with the flag of withheld points if it has one."""
    needed = list(needed)
    fields = [*needed, *optional, "withheld"]
    for cloud in even_chunks(io.read_chunks(path, fields=fields, size=CHUNK_POINTS)):
        for name in needed:
            if cloud.field_name(name) is None:
                raise _missing(name, io.describe(path).fields)
        yield cloud


def even_chunks(clouds: Iterable[io.PointCloud]) -> Iterator[io.PointCloud]:
    """The same points, CHUNK_POINTS at a time and then the rest."""
    parts, room = [], CHUNK_POINTS
    for cloud in clouds:
        start = 0
        while start < len(cloud):
            rows = slice(start, start + room)
            fields = {name: values[rows] for name, values in cloud.fields.items()}
            parts.append(io.PointCloud(cloud.points[rows], fields))
            start, room = rows.stop, room - len(parts[-1])
            if not room:
                yield _joined(parts)
                parts, room = [], CHUNK_POINTS
    if parts:
        yield _joined(parts)


def require_field(cloud: io.PointCloud, name: str) -> np.ndarray:
    own = cloud.field_name(name)
    if own is None:
        raise _missing(name, cloud.fields)
    return cloud.fields[own]


def feature_table(cloud: io.PointCloud, names: list[str]) -> np.ndarray:
    """These fields as float32 (N, C)."""
    table = np.empty((len(cloud), len(names)), np.float32)
    for channel, name in enumerate(names):
        values = require_field(cloud, name)
        if values.ndim != 1 or values.dtype.kind not in "biuf":
            raise UserError(f"its field {name!r} is not one number a point, as a feature must be")
        with np.errstate(over="ignore"):
            table[:, channel] = values
    return table


@dataclass(frozen=True)
class Standing:
    """Masks (N,) of the points that are more or less than ordinary ones."""

    placed: np.ndarray  # It has a position: finite, and not a beam without an echo.
    seen: np.ndarray  # The model sees it: placed, and not flagged as withheld.
    without_echo: int

    @classmethod
    def of(cls, cloud: io.PointCloud) -> "Standing":
        x, y, z = cloud.points.T
        placed = np.isfinite(x) & np.isfinite(y) & np.isfinite(z)
        at_origin = np.flatnonzero(x == 0)
        at_origin = at_origin[(y[at_origin] == 0) & (z[at_origin] == 0)]
        without_echo = len(at_origin) if len(at_origin) > _MOST_AT_ORIGIN else 0
        placed[at_origin[:without_echo]] = False
        flags = cloud.fields.get(cloud.field_name("withheld") or "")
        if flags is None or flags.ndim != 1 or flags.dtype.kind not in "biuf":
            return cls(placed, placed, without_echo)
        return cls(placed, placed & (flags != 1), without_echo)


def _joined(parts: list[io.PointCloud]) -> io.PointCloud:
    if len(parts) == 1:
        return parts[0]
    fields = {name: np.concatenate([p.fields[name] for p in parts]) for name in parts[0].fields}
    return io.PointCloud(np.concatenate([part.points for part in parts]), fields)


def _missing(name: str, fields: Iterable[str]) -> UserError:
    return UserError(f"it has no field {name!r}; it has: {', '.join(fields) or 'none'}")
