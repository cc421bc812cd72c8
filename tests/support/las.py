"""LAS files put together and taken apart byte by byte, with neither laspy nor layerzoo."""

import struct
from dataclasses import dataclass

import numpy as np

POINT_SIZES = [20, 28, 26, 34, 57, 63, 30, 36, 38, 59, 67]
HEADER_SIZES = [227, 227, 227, 235, 375]


def descriptor(name, code, options=0, low=0, high=0):
    return struct.pack("<2xBB32s28xq16xq16x80x", code, options, name.encode("latin-1"), low, high)


@dataclass
class Parts:
    """`waveforms` and `extended` are positions within `tail`, or None."""

    header: bytes
    records: list
    gap: bytes
    points: np.ndarray
    tail: bytes
    waveforms: int | None
    extended: int | None

    @staticmethod
    def record(owner, number, body, description=b"", length="H"):
        return struct.pack(f"<2x16sH{length}32s", owner, number, len(body), description) + body

    @classmethod
    def parse(cls, raw):
        position, start, number, _, size, count = struct.unpack_from("<HIIBHI", raw, 94)
        header, records = raw[:position], []
        for _ in range(number):
            end = position + 54 + struct.unpack_from("<H", raw, position + 20)[0]
            records.append(raw[position:end])
            position = end
        if raw[25] >= 4:
            (count,) = struct.unpack_from("<Q", raw, 247)
        points = np.frombuffer(raw, np.uint8, count * size, start).reshape(count, size).copy()
        end = start + points.size
        places = [
            struct.unpack_from("<Q", raw, at)[0] if at < HEADER_SIZES[raw[25]] else 0
            for at in (227, 235)
        ]
        places = [place - end if place else None for place in places]
        return cls(header, records, raw[position:start], points, raw[end:], *places)

    def __bytes__(self):
        header, middle = bytearray(self.header), b"".join(self.records) + self.gap
        start = len(header) + len(middle)
        struct.pack_into("<II", header, 96, start, len(self.records))
        struct.pack_into("<H", header, 105, self.points.shape[1])
        for at, place in ((227, self.waveforms), (235, self.extended)):
            if place is not None:
                struct.pack_into("<Q", header, at, start + self.points.size + place)
        return bytes(header) + middle + self.points.tobytes() + self.tail

    def other_records(self):
        return [record for record in self.records if record[2:11] != b"LASF_Spec"]

    def descriptors(self):
        return b"".join(record[54:] for record in self.records if record[2:11] == b"LASF_Spec")


def random_las(rng, point_format, count=None, extras=True):
    """Random bytes wherever the format takes any: dates, totals, names, padding and points."""
    minor = int(rng.integers([0, 0, 2, 2, 3, 3, 4][min(point_format, 6)], 5))
    count = int(rng.integers(0, 60)) if count is None else count
    header = bytearray(rng.bytes(HEADER_SIZES[minor] + rng.choice([0, 3])))
    struct.pack_into("<4s2xH16xBB", header, 0, b"LASF", 0, 1, minor)
    struct.pack_into("<H8xB2xI", header, 94, len(header), point_format, count)
    struct.pack_into("<6d", header, 131, 0.01, 0.01, 0.001, 770_000, 6_277_000, 0)

    owners = [b"LASF_Projection", "Géomètre".encode("latin-1"), b"a\0left over"]
    records = [Parts.record(o, 34735, rng.bytes(rng.integers(30)), rng.bytes(32)) for o in owners]
    size = POINT_SIZES[point_format]
    fields = [(descriptor("höhe", 4, 6, 1, 2), 2), (descriptor("normal", 29), 12)]
    for body, width in fields[: rng.integers(3) * extras]:
        records.insert(len(records) - 1, Parts.record(b"LASF_Spec", 4, body))
        size += width
    size += int(rng.choice([0, 0, 3])) * extras
    points = np.frombuffer(rng.bytes(count * size), np.uint8).reshape(count, size).copy()
    if point_format >= 9:  # lazrs can't compress these with several scanner channels.
        points[:, 15] &= 0xCF

    tail, waveforms, extended = b"", None, None
    if minor >= 3:
        struct.pack_into("<Q", header, 227, 0)
    if minor == 4:
        tail, extended = Parts.record(owners[1], 1, rng.bytes(9), length="Q"), 0
    if point_format in (4, 5, 9, 10):
        waveforms = len(tail)
        tail += Parts.record(b"LASF_Spec", 65535, rng.bytes(100), length="Q")
    if minor == 4:
        struct.pack_into("<IQ", header, 243, 1 + (waveforms is not None), count)
    return Parts(
        bytes(header), records, rng.bytes(rng.choice([0, 2])), points, tail, waveforms, extended
    )
