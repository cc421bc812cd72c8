"""Prepared scenes on disk, a folder for each tile.

They are made tile by tile, and mapped and not loaded, so even one file may exceed memory.
"""

import json
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, astuple, dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from filelock import FileLock

from layerzoo.atomic import atomic_write
from layerzoo.data.files import about_file, digest, fingerprint
from layerzoo.data.scenes import tiling
from layerzoo.data.scenes.chunks import file_chunks
from layerzoo.data.scenes.familiarity import FieldRanges
from layerzoo.data.scenes.grid import Plan
from layerzoo.data.scenes.preprocessing import feature_moments
from layerzoo.data.scenes.scan import Scan, Tile, require_points
from layerzoo.data.scenes.scene import Layout, Scene
from layerzoo.data.scenes.shelf import Shelf
from layerzoo.errors import UserError

_VERSION = 3  # Raise it when a file would give another scene.
_SUMMARY = "summary.json"
# Each open scene holds a file descriptor for each of its arrays.
_OPEN_SCENES = 16


class Labels(NamedTuple):
    record_codes: np.ndarray  # for each of the scene's `voxel_of_record`
    record_counts: np.ndarray  # how many points of the file each of those stands for
    voxel_codes: np.ndarray  # (V,)
    voxels_by_code: np.ndarray  # those inside the margin, in the order of their codes


@dataclass(frozen=True)
class CachedScene:
    """One tile. The counts and moments leave out its margin."""

    path: Path
    folder: Path
    whole: bool
    ranges: FieldRanges  # of the whole file
    codes: list[int]  # ascending
    code_counts: list[int]  # of voxels
    moments: list[list[float]]

    def open(self) -> tuple[Scene, Labels]:
        return _open(self.folder, self.whole)


@dataclass(frozen=True)
class CachedFile:
    scenes: list[CachedScene]  # none for a file without points
    crop_points: float
    without_echo: int


class SceneCache:
    def __init__(self, folder: Path, layout: Layout, label_field: str) -> None:
        self._folder, self._layout, self._label_field = folder / "scenes", layout, label_field

    def find(self, path: Path) -> CachedFile | None:
        folder = self._entry(path)
        try:
            file = _described(path, folder, json.loads((folder / _SUMMARY).read_bytes()))
            for scene in file.scenes:
                _open.__wrapped__(scene.folder, scene.whole)
        except (OSError, EOFError, KeyError, TypeError, ValueError):
            return None  # Missing or damaged: it is made again.
        return file

    def prepare(self, path: Path) -> CachedFile:
        folder = self._entry(path)
        with _writing(self._folder):
            folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.parents[1] / "lock"), closing(Shelf(self._folder)) as shelf:
            if file := self.find(path):
                return file  # Another rank got there first.
            with about_file(path):
                clouds = file_chunks(path, [self._label_field, *self._layout.features])
                scan = Scan(clouds, self._layout, shelf, torch.device("cpu"), self._label_field)
                require_points(scan)
            with _writing(self._folder):
                for outdated in (*folder.parents[1].iterdir(), folder):
                    if outdated.is_dir() and outdated != folder.parent:
                        shutil.rmtree(outdated, ignore_errors=True)
                tiles = [
                    _store(scan, scan.tile(core), folder / str(number))
                    for number, core in enumerate(scan.cores)
                ]
                summary = {
                    "tiles": tiles,
                    "ranges": asdict(FieldRanges.of(scan.sample)),
                    "crop_points": scan.points_in_a_crop() if tiles else 0,
                    "without_echo": scan.without_echo,
                }
                # The summary comes last: it says that the entry is whole.
                with atomic_write(folder / _SUMMARY) as stream:
                    stream.write(json.dumps(summary).encode())
        return _described(path, folder, summary)

    def _entry(self, path: Path) -> Path:
        settings = digest((_VERSION, tiling.TILE_POINTS, astuple(self._layout), self._label_field))
        return self._folder / digest(str(path.resolve())) / fingerprint(path) / settings


def _store(scan: Scan, tile: Tile, folder: Path) -> dict[str, Any]:
    """Writes a tile's arrays, and returns its entry in the summary."""
    prepared = scan.scene(tile)
    assert prepared is not None
    scene, rows, inside = prepared
    voxel_codes, own = tile.columns["codes"][rows], inside[rows].nonzero()[:, 0]
    ordered, order = voxel_codes[own].sort(stable=True)
    codes, counts = ordered.unique_consecutive(return_counts=True)
    arrays = {
        "points": scene.points,
        "features": scene.features,
        "keys": scene.plan.keys,
        "extent": scene.plan.extent,
        "voxel_of_record": scene.voxel_of_record.int(),
        "record_codes": tile.columns["codes"][inside],
        "record_counts": tile.columns["counts"][inside].int(),
        "voxel_codes": voxel_codes,
        "voxels_by_code": own[order].int(),
    }
    for name, array in arrays.items():
        values = array.numpy()
        if name.endswith("_codes") and np.array_equal(small := values.astype(np.int16), values):
            values = small
        with atomic_write(folder / f"{name}.npy") as stream:
            np.save(stream, np.ascontiguousarray(values))
    moments = feature_moments(scene.features[own].numpy())
    return {"codes": codes.tolist(), "code_counts": counts.tolist(), "moments": moments.tolist()}


def _described(path: Path, folder: Path, summary: dict[str, Any]) -> CachedFile:
    tiles, ranges = summary["tiles"], FieldRanges(**summary["ranges"])
    scenes = [
        CachedScene(path, folder / str(number), len(tiles) == 1, ranges, **tile)
        for number, tile in enumerate(tiles)
    ]
    return CachedFile(scenes, summary["crop_points"], summary["without_echo"])


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Can't write to {folder}: {error.strerror or error}. "
            "Set data.cache_dir to another folder."
        ) from error


@lru_cache(_OPEN_SCENES)
def _open(folder: Path, whole: bool) -> tuple[Scene, Labels]:
    def array(name: str) -> np.ndarray:
        # Copy on write, as torch has no read-only tensors.
        return np.asarray(np.load(folder / f"{name}.npy", mmap_mode="c"))

    points, features, keys, extent, voxels = (
        torch.from_numpy(array(name))
        for name in ("points", "features", "keys", "extent", "voxel_of_record")
    )
    scene = Scene(points, features, Plan(keys, extent), voxels, whole)
    return scene, Labels(*map(array, Labels._fields))
