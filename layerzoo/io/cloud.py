"""The in-memory form of a point-cloud file."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from layerzoo.errors import UserError


class FileFormatError(UserError):
    """A file is corrupt, truncated or ambiguous, or its format can't hold what it is given."""


@dataclass(eq=False, repr=False)
class PointCloud:
    """N points, with named per-point values and, for a mesh, triangles.

    Attributes:
        points: float64 (N, 3) in file order. Rows with NaN or inf are kept.
        fields: name to an array of N rows.
        faces: int64 (F, 3) indices into `points`, or None.
        source: opaque; whatever else the file held, such as a LAS header. `write` puts it back
            when the format is the same.
    """

    points: np.ndarray
    fields: dict[str, np.ndarray] = field(default_factory=dict)
    faces: np.ndarray | None = None
    source: object = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        self.points = np.asarray(self.points, dtype=np.float64)
        if self.points.ndim != 2 or self.points.shape[1] != 3:
            raise ValueError(f"points must have shape (N, 3), got {self.points.shape}")
        self.fields = {name: np.asarray(values) for name, values in self.fields.items()}
        for name, values in self.fields.items():
            if values.shape[:1] != (len(self),):
                raise ValueError(
                    f"field {name!r} must have {len(self)} rows, got shape {values.shape}"
                )
        if self.faces is not None:
            self.faces = _checked_faces(np.asarray(self.faces), len(self))

    def __len__(self) -> int:
        return len(self.points)

    def __repr__(self) -> str:
        faces = "" if self.faces is None else f", {len(self.faces)} faces"
        return f"PointCloud({len(self)} points{faces}, fields={list(self.fields)})"

    def field_name(self, name: str) -> str | None:
        """Returns the key of `fields` that equals `name` apart from case, or None."""
        return find_name(name, self.fields)

    def with_field(self, name: str, values: ArrayLike) -> "PointCloud":
        """Returns a cloud with this field added or replaced, which shares everything else.

        A replaced field keeps its spelling, its place and, if the values fit, its dtype.
        """
        array = np.asarray(values)
        if (existing := self.field_name(name)) is not None:
            name, dtype = existing, self.fields[existing].dtype
            if fits(array, dtype):
                array = array.astype(dtype, copy=False)
        return replace(self, fields={**self.fields, name: array})


def _checked_faces(faces: np.ndarray, count: int) -> np.ndarray:
    if faces.ndim != 2 or faces.shape[1] != 3 or not fits(faces, np.int64):
        raise ValueError(f"faces must be integers of shape (F, 3), got {faces.dtype} {faces.shape}")
    outside = np.argwhere((faces < 0) | (faces >= count))
    if len(outside):
        row, corner = outside[0]
        raise ValueError(
            f"triangle {row + 1} uses vertex {faces[row, corner]:.0f} (counted from 0), "
            f"but there are {count} vertices"
        )
    return faces.astype(np.int64, copy=False)


def find_name(name: str, names: Iterable[str]) -> str | None:
    """Returns `name` as `names` spells it, preferring an exact match."""
    matches = [other for other in names if other.lower() == name.lower()]
    return name if name in matches else next(iter(matches), None)


def fits(values: np.ndarray, dtype: DTypeLike) -> bool:
    """Says whether `values` are numbers that `dtype` holds exactly."""
    if values.dtype.kind not in "biuf" or np.dtype(dtype).kind not in "biuf":
        return False
    if values.dtype == dtype:
        return True
    with np.errstate(invalid="ignore", over="ignore"):
        cast = values.astype(dtype)
        # Either comparison alone misses a case: wrap-around, or rounding past 2**53.
        return np.array_equal(cast, values, equal_nan=True) and np.array_equal(
            cast.astype(values.dtype), values, equal_nan=True
        )


def is_words(values: np.ndarray) -> bool:
    """Says whether `values` are strings: NumPy's, or Python's in an array of objects."""
    if values.dtype == object:
        return all(isinstance(value, str) for value in values.flat)
    return values.dtype.kind == "U"


def from_columns(
    columns: Mapping[str, np.ndarray], faces: np.ndarray | None = None, source: object = None
) -> PointCloud:
    """Builds a cloud from named columns, three of which are x, y and z in any case."""
    fields = dict(columns)
    axes = []
    for axis in "xyz":
        name = find_name(axis, fields)
        if name is None:
            raise FileFormatError(f"the points have no {axis}, only {', '.join(columns)}")
        axes.append(fields.pop(name))
    with np.errstate(invalid="ignore"):  # A signalling NaN.
        points = np.stack(axes, axis=1, dtype=np.float64)
    return PointCloud(points, fields, faces, source=source)


def from_table(table: np.ndarray) -> PointCloud:
    """Builds a cloud from unnamed columns, of which the first three are x, y and z."""
    fields = {column_name(i): table[:, i] for i in range(3, table.shape[1])}
    return PointCloud(table[:, :3], fields)


def column_name(position: int) -> str:
    """Names a column that the file leaves unnamed."""
    return f"column_{position + 1}"


def scalar_columns(fields: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Splits each field of several values a point into `name_0`, `name_1` and so on."""
    columns = {}
    for name, values in fields.items():
        if values.ndim == 1:
            parts = {name: values}
        else:
            places = np.ndindex(values.shape[1:])
            parts = {f"{name}_{i}": values[(..., *place)] for i, place in enumerate(places)}
        for part, column in parts.items():
            if part in columns or part.lower() in ("x", "y", "z"):
                raise FileFormatError(f"two columns would be named {part!r}; rename the field")
            columns[part] = column
    return columns
