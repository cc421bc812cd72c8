"""Prepared scenes on disk. They are mapped, not loaded, so a data set may exceed memory."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock

from layerzoo import io
from layerzoo.data.files import about_file, digest, fingerprint
from layerzoo.data.scenes.classes import whole_codes
from layerzoo.data.scenes.grid import Plan
from layerzoo.data.scenes.preprocessing import feature_moments
from layerzoo.data.scenes.scene import Layout, Scene, prepare_scene, require_field
from layerzoo.errors import UserError
from layerzoo.io.atomic import atomic_write

_VERSION = 2  # Raise it when a file would give another scene.
_SUMMARY = "summary.json"
# Each open scene holds a file descriptor for each of its arrays.
_OPEN_SCENES = 16


class Labels(NamedTuple):
    point_codes: np.ndarray  # (N,) as in the file
    voxel_codes: np.ndarray  # (V,)
    voxels_by_code: np.ndarray  # (V,) voxels in the order of their codes


@dataclass(frozen=True)
class CachedScene:
    path: Path
    folder: Path
    columns: int
    codes: list[int]  # ascending
    code_counts: list[int]  # of voxels
    moments: list[list[float]]

    def open(self) -> tuple[Scene, Labels]:
        return _open(self.folder, self.columns)


class SceneCache:
    def __init__(self, folder: Path, layout: Layout, label_field: str) -> None:
        self._folder, self._layout, self._label_field = folder / "scenes", layout, label_field

    def find(self, path: Path) -> CachedScene | None:
        folder = self._entry(path)
        try:
            scene = CachedScene(path, folder, **json.loads((folder / _SUMMARY).read_bytes()))
            _open.__wrapped__(folder, scene.columns)
        except (OSError, EOFError, TypeError, ValueError):
            return None  # Missing or damaged: it is made again.
        return scene

    def prepare(self, path: Path) -> CachedScene:
        folder = self._entry(path)
        with _writing(self._folder):
            folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.parents[1] / "lock"):
            if scene := self.find(path):
                return scene  # Another rank got there first.
            with about_file(path):
                arrays, summary = self._contents(io.read(path))
            with _writing(self._folder):
                for outdated in folder.parents[1].iterdir():
                    if outdated.is_dir() and outdated != folder.parent:
                        shutil.rmtree(outdated, ignore_errors=True)
                # The summary comes last: it says that the entry is whole.
                for name, array in arrays.items():
                    with atomic_write(folder / f"{name}.npy") as stream:
                        np.save(stream, array)
                with atomic_write(folder / _SUMMARY) as stream:
                    stream.write(json.dumps(summary).encode())
        return CachedScene(path, folder, **summary)

    def _entry(self, path: Path) -> Path:
        settings = digest((_VERSION, astuple(self._layout), self._label_field))
        return self._folder / digest(str(path.resolve())) / fingerprint(path) / settings

    def _contents(self, cloud: io.PointCloud) -> tuple[dict[str, np.ndarray], dict]:
        field = require_field(cloud, self._label_field)
        point_codes = whole_codes(cloud.fields[field], field)
        scene, rows = prepare_scene(cloud, self._layout)
        voxel_codes = point_codes[rows]
        labels = Labels(point_codes, voxel_codes, np.argsort(voxel_codes, kind="stable"))
        codes, counts = np.unique(voxel_codes, return_counts=True)
        arrays = {
            "points": scene.points,
            "features": scene.features,
            "keys": scene.plan.keys,
            "voxel_of_point": scene.voxel_of_point,
            **labels._asdict(),
        }
        return arrays, {
            "columns": scene.plan.columns,
            "codes": codes.tolist(),
            "code_counts": counts.tolist(),
            "moments": feature_moments(scene.features).tolist(),
        }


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
def _open(folder: Path, columns: int) -> tuple[Scene, Labels]:
    def array(name: str) -> np.ndarray:
        return np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r"))

    plan = Plan(array("keys"), columns)
    scene = Scene(array("points"), array("features"), plan, array("voxel_of_point"))
    return scene, Labels(*map(array, Labels._fields))
