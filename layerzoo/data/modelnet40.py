"""ModelNet40 in the HDF5 layout that PointNet introduced."""

from pathlib import Path, PureWindowsPath

import h5py
import numpy as np

from layerzoo.data.sets import CloudSet, Splits, as_batch, check_values
from layerzoo.errors import UserError
from layerzoo.text import read_text

_ARCHIVE = "modelnet40_ply_hdf5_2048"
_EXPECTED = (
    "data.root must be the folder with shape_names.txt, ply_data_train*.h5 and ply_data_test*.h5. "
    f"They come in {_ARCHIVE}.zip, linked from https://github.com/charlesq34/pointnet "
    "(for academic research only)."
)


def load_modelnet40(root: str | None = None, num_points: int = 1024) -> Splits:
    """The first `num_points` stored points of every shape, in the official split."""
    if root is None:
        raise UserError(f"data.root is not set. {_EXPECTED}")
    folder = Path(root)
    if (folder / _ARCHIVE).is_dir():
        folder /= _ARCHIVE
    if not (folder / "shape_names.txt").is_file():
        raise UserError(f"There is no {folder / 'shape_names.txt'}. {_EXPECTED}")
    names = _lines(folder / "shape_names.txt")
    return Splits(
        train=_read_split(folder, "train", num_points, len(names)),
        test=_read_split(folder, "test", num_points, len(names)),
        class_names=names,
        preprocessing={"normalize": "unit_sphere"},
    )


def _lines(path: Path) -> list[str]:
    lines = (line.strip() for line in read_text(path).splitlines())
    return [line for line in lines if line and not line.startswith("#")]


def _read_split(folder: Path, split: str, num_points: int, num_classes: int) -> CloudSet:
    listing = folder / f"{split}_files.txt"
    if listing.is_file():
        # The archive's lists name each file by a path on its author's machine.
        paths = [folder / PureWindowsPath(line).name for line in _lines(listing)]
    else:
        paths = sorted(folder.glob(f"ply_data_{split}*.h5"))
    if not paths:
        raise UserError(f"{folder} has no {split} files. {_EXPECTED}")
    parts = [_read_file(path, num_points, num_classes) for path in paths]
    return CloudSet(*(np.concatenate(column) for column in zip(*parts, strict=True)))


def _read_file(path: Path, num_points: int, num_classes: int) -> tuple[np.ndarray, np.ndarray]:
    if not path.is_file():
        raise UserError(f"There is no {path}. {_EXPECTED}")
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
