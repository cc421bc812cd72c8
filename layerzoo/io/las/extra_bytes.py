"""The fields that follow a point's standard ones, and the records that describe them."""

import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from layerzoo.io.cloud import FileFormatError
from layerzoo.io.streaming import holds

DESCRIPTORS = (b"LASF_Spec", 4)
DESCRIPTOR_SIZE = 192

_TYPES = ("u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8")
_NO_DATA, _MINIMUM, _MAXIMUM, _SCALE, _OFFSET = 1, 2, 4, 8, 16  # Bits of the options.
_PLACES = {_NO_DATA: 40, _MINIMUM: 64, _MAXIMUM: 88, _SCALE: 112, _OFFSET: 136}
_LONGEST_NAME = 32
_UNNAMED = "ExtraBytes"


@dataclass(frozen=True)
class Extra:
    """One field. Bytes that no record describes have no descriptor."""

    name: str
    dtype: np.dtype
    descriptor: bytes = b""

    @classmethod
    def new(cls, name: str, dtype: np.dtype) -> "Extra":
        if not name.isascii() or not 0 < len(name) <= _LONGEST_NAME:
            raise FileFormatError(f"LAS needs a name of 1 to 32 ASCII characters, not {name!r}")
        return cls(name, dtype, struct.pack("<4x32s156x", name.encode())).retyped(dtype)

    def retyped(self, dtype: np.dtype) -> "Extra":
        """The field as plain numbers of another type, with its name and description."""
        code = {"b1": "u1", "f2": "f4"}.get(dtype.str[1:], dtype.str[1:])
        if code not in _TYPES:
            raise FileFormatError(f"LAS holds only numbers, but field {self.name!r} is {dtype}")
        old = self.descriptor or Extra.new(self.name, dtype).descriptor
        descriptor = struct.pack("<2xBx32s124x32s", _TYPES.index(code) + 1, old[4:36], old[160:])
        return Extra(self.name, np.dtype(f"<{code}"), descriptor)

    def stores_like(self, other: "Extra") -> bool:
        return self.dtype == other.dtype and (self._scaling is None) == (other._scaling is None)

    def decode(self, stored: np.ndarray) -> np.ndarray:
        if self._scaling is None:
            return stored.copy()
        scale, offset = self._scaling
        return stored * scale + offset

    def encode(self, values: np.ndarray) -> np.ndarray | None:
        """The values as they are stored, or None if they don't fit."""
        if values.dtype.kind not in "biuf" or values.shape[1:] != self.dtype.shape:
            return None
        stored = values
        if self._scaling is not None:
            scale, offset = self._scaling
            stored = (values - offset) / scale
            if self.dtype.base.kind != "f":
                exact, stored = stored, np.round(stored)
                if values.dtype.kind != "f" and not np.allclose(stored, exact, rtol=0, atol=1e-6):
                    return None
        return stored if holds(self.dtype.base, stored) else None

    def covering(self, stored: np.ndarray) -> "Extra":
        """The field without a declared range, if these stored values leave it."""
        low, high, no_data = map(self._declared, (_MINIMUM, _MAXIMUM, _NO_DATA))
        outside = np.zeros(stored.shape, bool)
        if low is not None:
            outside |= stored < low
        if high is not None:
            outside |= stored > high
        if no_data is not None:
            outside &= stored != no_data
        if not outside.any():
            return self
        descriptor = bytearray(self.descriptor)
        descriptor[3] &= ~(_MINIMUM | _MAXIMUM)
        descriptor[_PLACES[_MINIMUM] : _PLACES[_SCALE]] = bytes(48)
        return replace(self, descriptor=bytes(descriptor))

    @property
    def _scaling(self) -> tuple[np.ndarray | float, np.ndarray | float] | None:
        scale, offset = self._declared(_SCALE), self._declared(_OFFSET)
        if scale is None and offset is None:
            return None
        return 1.0 if scale is None else scale, 0.0 if offset is None else offset

    def _declared(self, option: int) -> np.ndarray | None:
        # Without a type, the options are the number of bytes.
        if not self.descriptor or not self.descriptor[2] or not self.descriptor[3] & option:
            return None
        kind = "f" if option in (_SCALE, _OFFSET) else self.dtype.base.kind
        count = self.dtype.itemsize // self.dtype.base.itemsize
        return np.frombuffer(self.descriptor, f"<{kind}8", count, _PLACES[option])


def parse(bodies: Iterable[bytes], size: int, taken: Iterable[str]) -> list[Extra]:
    """The fields in a point's `size` extra bytes, named unlike the standard ones in `taken`."""
    extras: list[Extra] = []
    names = set(taken)
    for number, body in enumerate(bodies if size else ()):
        # A later record goes on from the earlier ones, or repeats them.
        earlier = {extra.descriptor[4:36] for extra in extras}
        for start in range(0, len(body) - DESCRIPTOR_SIZE + 1, DESCRIPTOR_SIZE):
            descriptor = body[start : start + DESCRIPTOR_SIZE]
            if descriptor[4:36] in earlier:
                continue
            name = descriptor[4:36].partition(b"\0")[0].decode(errors="replace")
            dtype = _dtype(name, descriptor)
            if dtype.itemsize > size:
                if number:
                    break
                raise FileFormatError(f"corrupt header: a point has no room for field {name!r}")
            size -= dtype.itemsize
            extras.append(Extra(_unique(name, names), dtype, descriptor))
    if size:
        extras.append(Extra(_unique(_UNNAMED, names), _raw_bytes(size)))
    return extras


def compose(extras: Sequence[Extra]) -> bytes:
    """The body of one record for all the fields."""
    parts = []
    for extra in extras:
        size = extra.dtype.itemsize
        for start in () if extra.descriptor else range(0, size, 255):
            name = f"{extra.name}{start or ''}".encode()
            parts.append(struct.pack("<3xB32s156x", min(size - start, 255), name))
        parts.append(extra.descriptor)
    body = b"".join(parts)
    if len(body) > 0xFFFF:
        raise FileFormatError(f"LAS holds at most {0xFFFF // DESCRIPTOR_SIZE} extra fields")
    return body


def _dtype(name: str, descriptor: bytes) -> np.dtype:
    code, options = descriptor[2:4]
    if code > 3 * len(_TYPES):
        raise FileFormatError(f"corrupt header: field {name!r} has the unknown type {code}")
    if code == 0:
        return _raw_bytes(options)
    more, kind = divmod(code - 1, len(_TYPES))
    return np.dtype((f"<{_TYPES[kind]}", (more + 1,) if more else ()))


def _raw_bytes(size: int) -> np.dtype:
    return np.dtype(("u1", () if size == 1 else (size,)))


def _unique(name: str, names: set[str]) -> str:
    result, number = name, 1
    while result in names:
        number += 1
        result = f"{name}_{number}"
    names.add(result)
    return result
