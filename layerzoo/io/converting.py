"""Copies a file with some fields set, where its own format can't do so in place."""

import io
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np

from layerzoo.io import formats
from layerzoo.io.cloud import PointCloud
from layerzoo.io.streaming import Copy, Feed, Samples, overlay, with_room

_BARE_FORMATS = (".bin", ".npy")  # They hold nothing but points and fields.


def convert(source: Path, target: Path, samples: Samples) -> Copy:
    suffix = target.suffix.lower()
    streamed = _streamed_ply(source, target, samples) if suffix == ".ply" else None
    if streamed is not None:
        return streamed
    cloud = formats.read(source)
    with formats.naming(target):
        notes = _notes(source)
        if cloud.faces is not None and suffix not in (".ply", ".npz"):
            notes.append(f"{suffix} can't hold the {len(cloud.faces):,} faces")
        cloud = _with_fields(cloud, samples, notes)
        _try_values(cloud, target, samples)

    def run(stream: BinaryIO, feed: Feed) -> None:
        formats.writer(target).write(stream, _filled(cloud, feed), suffix)

    return Copy(run, notes)


def _streamed_ply(source: Path, target: Path, samples: Samples) -> Copy | None:
    """In flat memory, if the source comes in chunks and no type depends on its values."""
    from layerzoo.io.ply.header import TYPES
    from layerzoo.io.ply.writing import ply_type, write_chunks

    with formats.naming(source):
        scan = formats.streamed(source, None, 1)
        if scan is None or scan.count is None:
            return None
        first, count = next(scan.chunks), scan.count
    with formats.naming(target):
        samples = {name: values.astype(ply_type(name, values)) for name, values in samples.items()}
        notes = _notes(source)
        first = _with_fields(first, samples, notes)
        if any(values.dtype.str[1:] not in TYPES for values in first.fields.values()):
            return None
        write_chunks(io.BytesIO(), [first], count)

    def clouds(feed: Feed) -> Iterator[PointCloud]:
        for cloud in formats.read_chunks(source) if count else [first]:
            yield _filled(_with_fields(cloud, samples, []), feed)

    return Copy(lambda stream, feed: write_chunks(stream, clouds(feed), count), notes)


def _notes(source: Path) -> list[str]:
    if source.suffix.lower() in _BARE_FORMATS:
        return []
    return ["the points and fields are kept, but not the rest of the file's layout"]


def _with_fields(cloud: PointCloud, samples: Samples, notes: list[str]) -> PointCloud:
    fields = dict(cloud.fields)
    for name, sample in samples.items():
        key = cloud.field_name(name) or name
        fields[key] = with_room(key, fields.get(key), sample, len(cloud), notes)
    return replace(cloud, fields=fields)


def _filled(cloud: PointCloud, feed: Feed) -> PointCloud:
    for name, values in feed.take(len(cloud)).items():
        overlay(name, cloud.fields[cloud.field_name(name) or name], values)
    return cloud


def _try_values(cloud: PointCloud, target: Path, samples: Samples) -> None:
    """Writes the first point to nowhere, with each value that may come."""
    module, suffix = formats.writer(target), target.suffix.lower()
    for name, sample in samples.items() if len(cloud) else ():
        rows = np.zeros(len(sample), np.int64)
        fields = {key: column[rows] for key, column in cloud.fields.items()}
        trial = PointCloud(cloud.points[rows], fields, source=cloud.source)
        module.write(io.BytesIO(), trial.with_field(name, sample), suffix)
