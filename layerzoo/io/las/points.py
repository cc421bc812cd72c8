"""The fields within rows of bytes, one row a point."""

from dataclasses import dataclass
from itertools import accumulate

import laspy
import numpy as np

from layerzoo.io.cloud import FileFormatError
from layerzoo.io.las.extra_bytes import Extra


@dataclass
class PointLayout:
    """laspy's standard fields of a point format, and then the extra ones."""

    standard: laspy.PointFormat
    extras: list[Extra]

    @property
    def standard_names(self) -> list[str]:
        return list(self.standard.dimension_names)[3:]

    @property
    def names(self) -> list[str]:
        return [*self.standard_names, *(extra.name for extra in self.extras)]

    @property
    def size(self) -> int:
        return self.standard.size + sum(extra.dtype.itemsize for extra in self.extras)

    def place(self, name: str) -> int | None:
        """The position of a field among the extra ones."""
        return next((i for i, extra in enumerate(self.extras) if extra.name == name), None)

    def record(self, rows: np.ndarray) -> laspy.PackedPointRecord:
        """A view of the standard fields."""
        array = rows[:, : self.standard.size].view(self.standard.dtype())[:, 0]
        return laspy.PackedPointRecord(array, self.standard)

    def stored(self, rows: np.ndarray, place: int) -> np.ndarray:
        """A view of an extra field, as it is stored."""
        sizes = (extra.dtype.itemsize for extra in self.extras)
        starts = list(accumulate(sizes, initial=self.standard.size))
        dtype = self.extras[place].dtype
        column = rows[:, starts[place] : starts[place + 1]].view(dtype.base)
        return column if dtype.shape else column[:, 0]

    def get(self, rows: np.ndarray, name: str) -> np.ndarray:
        place = self.place(name)
        if place is None:
            return np.array(self.record(rows)[name])
        return self.extras[place].decode(self.stored(rows, place))

    def set(self, rows: np.ndarray, name: str, values: np.ndarray) -> None:
        """Stores the values that aren't masked, and drops a declared range that they leave."""
        where: slice | np.ndarray = slice(None)
        if np.ma.is_masked(values):
            where = ~np.ma.getmaskarray(values)
        values, place = np.ma.getdata(values)[where], self.place(name)
        if place is None:
            self.check_standard(name, values)
            record = self.record(rows)
            column = np.array(record[name])
            column[where] = values
            record[name][:] = column
            return
        extra = self.extras[place]
        stored = extra.encode(values)
        if stored is None:
            raise FileFormatError(
                f"field {name!r} is {extra.dtype}, which can't hold all the values from "
                f"{values.min()} to {values.max()}"
            )
        view = self.stored(rows, place)
        view[where] = stored
        self.extras[place] = extra.covering(view[where])

    def check_standard(self, name: str, values: np.ndarray) -> None:
        if values.dtype.kind not in "biuf" or values.ndim != 1:
            raise FileFormatError(
                f"LAS holds only numbers in {name!r}, one a point, "
                f"not {values.dtype} {values.shape}"
            )
        dimension = self.standard.dimension_by_name(name)
        if dimension.kind == laspy.DimensionKind.FloatingPoint:
            return
        low, high = dimension.min, dimension.max
        wrong = (values < low) | (values > high)
        if values.dtype.kind == "f":
            wrong |= values != np.round(values)
        if wrong.any():
            raise FileFormatError(
                f"field {name!r} of LAS point format {self.standard.id} holds whole "
                f"numbers from {low} to {high}, so it can't hold {values[wrong][0]}; "
                "use a field of another name"
            )
