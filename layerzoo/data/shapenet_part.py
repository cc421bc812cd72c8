"""ShapeNetPart (Yi et al. 2016): shapes of 16 categories, labelled with 50 parts in all."""

import json
from pathlib import Path, PurePosixPath

import numpy as np

from layerzoo.atomic import atomic_write
from layerzoo.data.files import data_cache, digest, fingerprint, progress, refuse_bad_files
from layerzoo.data.number_table import read_numbers
from layerzoo.data.sets import IGNORE, Splits, StreamedSet, data_source
from layerzoo.errors import UserError
from layerzoo.text import read_text

# The parts are numbered through the categories, in this order.
PARTS = {
    "airplane": 4,
    "bag": 2,
    "cap": 2,
    "car": 4,
    "chair": 4,
    "earphone": 3,
    "guitar": 3,
    "knife": 2,
    "lamp": 4,
    "laptop": 2,
    "motorbike": 6,
    "mug": 2,
    "pistol": 3,
    "rocket": 3,
    "skateboard": 3,
    "table": 3,
}
CATEGORY_OF_PART = np.repeat(np.arange(len(PARTS)), list(PARTS.values()))
_ARCHIVE = "shapenetcore_partanno_segmentation_benchmark_v0_normal"
_EXPECTED = f"data.root must be the folder that {_ARCHIVE}.zip unpacks to."


@data_source
def load_shapenet_part(
    root: str | None = None,
    num_points: int = 2048,
    normals: bool = False,
    train_on_val: bool = True,
    cache_dir: str | None = None,
    test_only: bool = False,
) -> Splits:
    """The official split. A point's features are its shape's category, one-hot, and its normal."""
    if root is None:
        raise UserError(f"data.root is not set. {_EXPECTED}")
    folder = Path(root) / _ARCHIVE if (Path(root) / _ARCHIVE).is_dir() else Path(root)

    def shapes(*lists: str) -> _Shapes:
        paths = [path for name in lists for path in _listed_files(folder, name)]
        return _Shapes(_cached_rows(paths, data_cache(cache_dir)), num_points, normals)

    train = None if test_only else shapes("train", *["val"] * train_on_val)
    return Splits(
        train=train,
        test=shapes("test"),
        val=None if test_only or train_on_val else shapes("val"),
        class_names=[f"{name}_{part}" for name, count in PARTS.items() for part in range(count)],
        task="segmentation",
        class_counts=None if train is None else train.class_counts(),
        preprocessing={"normals": normals},
        feature_names=[*PARTS, *(("nx", "ny", "nz") if normals else ())],
    )


class _Shapes(StreamedSet):
    """Draws `num_points` of a shape. A smaller one is filled up with repeats that don't count."""

    def __init__(self, rows: np.ndarray, num_points: int, normals: bool) -> None:
        self._rows, self._num_points, self._normals = rows, num_points, normals
        self._offsets = np.append(np.flatnonzero(rows[:, 7]), len(rows))

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def class_counts(self) -> list[int]:
        return np.bincount(self._rows[:, 6].astype(int), minlength=len(CATEGORY_OF_PART)).tolist()

    def sample(self, index: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        shape = self._rows[self._offsets[index] : self._offsets[index + 1]]
        rows = shape[np.resize(rng.permutation(len(shape)), self._num_points)]
        labels = rows[:, 6].astype(np.int64)
        features = np.zeros((len(rows), len(PARTS) + 3 * self._normals), np.float32)
        features[:, CATEGORY_OF_PART[labels[0]]] = 1
        if self._normals:
            features[:, -3:] = rows[:, 3:6]
        labels[len(shape) :] = IGNORE
        return rows[:, :3], labels, features


def _listed_files(folder: Path, split: str) -> list[Path]:
    listing = folder / "train_test_split" / f"shuffled_{split}_file_list.json"
    if not listing.is_file():
        raise UserError(f"There is no {listing}. {_EXPECTED}")
    form = 'a JSON list of names such as "shape_data/02691156/1a04e3ea"'
    try:
        names = json.loads(read_text(listing))
    except json.JSONDecodeError as error:
        raise UserError(f"{listing} must be {form}: {error}.") from error
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise UserError(f"{listing} must be {form}.")
    shapes = (PurePosixPath(name.replace("\\", "/")) for name in names)
    return [folder / shape.parent.name / f"{shape.name}.txt" for shape in shapes]


def _cached_rows(paths: list[Path], cache: Path) -> np.ndarray:
    """All shapes end to end, mapped: x y z nx ny nz part, and 1 where a shape starts."""
    file = cache / f"shapenet-part-{digest([fingerprint(path) for path in paths])}.npy"
    try:
        return np.load(file, mmap_mode="r")
    except (OSError, EOFError, ValueError):
        pass  # Missing or damaged: it is made again.
    shapes, problems = [np.empty((0, 8), np.float32)], []
    for path in progress(paths, len(paths), f"Preparing {len(paths)} shapes"):
        try:
            shapes.append(_read_shape(path))
        except UserError as error:
            problems.append(str(error))
    refuse_bad_files(problems, len(paths))
    rows = np.concatenate(shapes)
    try:
        with atomic_write(file) as stream:
            np.save(stream, rows)
    except OSError as error:
        raise UserError(
            f"Can't write {file}: {error.strerror}. Set data.cache_dir to another folder."
        ) from error
    return rows


def _read_shape(path: Path) -> np.ndarray:
    rows = read_numbers(path, "x y z nx ny nz part")
    parts = rows[:, 6]
    if not np.isin(parts, np.arange(len(CATEGORY_OF_PART))).all():
        raise UserError(f"{path}: the last column must hold parts from 0 to 49")
    if len(np.unique(CATEGORY_OF_PART[parts.astype(int)])) != 1:
        raise UserError(f"{path}: a shape must have points, and parts of one category only")
    return np.column_stack([rows, np.arange(len(rows)) == 0]).astype(np.float32)
