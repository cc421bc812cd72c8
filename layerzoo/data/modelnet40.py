"""ModelNet40 in the HDF5 layout that PointNet introduced."""

import re
from itertools import dropwhile
from pathlib import Path, PureWindowsPath

import h5py
import numpy as np

from layerzoo.data.sets import CloudSet, Splits, as_batch, check_values, data_source
from layerzoo.errors import UserError
from layerzoo.text import read_text

_ARCHIVE = "modelnet40_ply_hdf5_2048"
_CLASSES = 40
_HEADING_OF_FILES = re.compile(r"(?!.*\.(h5|hdf5?)$).*", re.IGNORECASE)
_HEADING_OF_NAMES = re.compile(
    r".*:|[-=_*]+|(class|label|category|name)(_name)?|.*(classes|labels|categories|names|modelnet).*",
    re.IGNORECASE,
)
_EXPECTED = (
    "data.root must be the folder with shape_names.txt, ply_data_train*.h5 and ply_data_test*.h5. "
    f"They come in {_ARCHIVE}.zip, linked from https://github.com/charlesq34/pointnet "
    "(for academic research only)."
)


@data_source
def load_modelnet40(
    root: str | None = None, num_points: int = 1024, test_only: bool = False
) -> Splits:
    """The first `num_points` stored points of every shape, in the official split."""
    if root is None:
        raise UserError(f"data.root is not set. {_EXPECTED}")
    folder = Path(root)
    if (folder / _ARCHIVE).is_dir():
        folder /= _ARCHIVE
    listing = folder / "shape_names.txt"
    if not listing.is_file():
        raise UserError(f"There is no {listing}. {_EXPECTED}")
    names = _lines(listing, _HEADING_OF_NAMES)
    train_files, test_files = [] if test_only else _files(folder, "train"), _files(folder, "test")
    if both := sorted({*train_files} & {*test_files}):
        raise UserError(f"{both[0]} is in train_files.txt and test_files.txt. Keep it in one.")
    train = None if test_only else _read_files(train_files, num_points, len(names))
    test = _read_files(test_files, num_points, len(names))
    # A heading would move every name to the next label.
    labelled = 1 + max(int(s.clouds.labels.max()) for s in (train, test) if s is not None)
    if not test_only and len(names) > max(labelled, _CLASSES):
        raise UserError(
            f"{listing} has {len(names)} names, from {names[0]!r} to {names[-1]!r}, but the labels "
            f"end at {labelled - 1}. It must hold one class a line, and nothing else."
        )
    return Splits(train, test, names, preprocessing={"normalize": "unit_sphere"})


def _lines(path: Path, heading: re.Pattern[str]) -> list[str]:
    """A list's entries, without the lines at its top that are headings."""
    lines = (line.strip().strip("\"'") for line in read_text(path).splitlines())
    entries = [line for line in lines if line and not line.startswith("#")]
    if not entries:
        raise UserError(f"{path} is empty. {_EXPECTED}")
    return list(dropwhile(heading.fullmatch, entries)) or entries


def _files(folder: Path, split: str) -> list[Path]:
    listing = folder / f"{split}_files.txt"
    if not listing.is_file():
        if paths := sorted(folder.glob(f"ply_data_{split}*.h5")):
            return paths
        raise UserError(f"{folder} has no {split} files. {_EXPECTED}")
    # The archive's lists name each file by a path on its author's machine.
    paths = [folder / PureWindowsPath(line).name for line in _lines(listing, _HEADING_OF_FILES)]
    for path in paths:
        if not path.is_file():
            raise UserError(f"{listing} names {path.name}, but there is no {path}. {_EXPECTED}")
        if paths.count(path) > 1:
            raise UserError(f"{listing} names {path.name} twice. Remove one of the lines.")
    return paths


def _read_files(paths: list[Path], num_points: int, num_classes: int) -> CloudSet:
    parts = [_read_file(path, num_points, num_classes) for path in paths]
    samples = CloudSet(*(np.concatenate(column) for column in zip(*parts, strict=True)))
    if not len(samples):
        raise UserError(f"{paths[0]} holds no shapes. Unpack or download it again.")
    return samples


def _read_file(path: Path, num_points: int, num_classes: int) -> tuple[np.ndarray, np.ndarray]:
    try:
        with h5py.File(path, "r") as file:
            points, labels = file["data"][:, :num_points], file["label"][:].reshape(-1)
        batch = as_batch(points, labels)
    except (OSError, KeyError, ValueError) as error:
        raise UserError(
            f"{path} is not an HDF5 file with the arrays 'data' and 'label' ({error}). "
            "Unpack or download it again."
        ) from error
    if points.shape[1] < num_points:
        raise UserError(
            f"data.num_points={num_points}, but {path} holds {points.shape[1]} points a shape. "
            "Lower it."
        )
    check_values(batch, num_classes, str(path))
    return points, labels
