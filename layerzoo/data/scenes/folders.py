"""Which files are for training, validation and testing."""

from pathlib import Path

from layerzoo.data.files import digest, entries, list_files, note, note_ignored
from layerzoo.data.folder_layout import split_of
from layerzoo.errors import UserError

_EXPECTED = "data.root must hold train/, test/ and optionally val/ folders of labelled files."


def find_scene_files(
    root: str | None, val_fraction: float, seed: int, *, test_only: bool
) -> dict[str, list[Path]]:
    """The files of train, val and test. Without a val folder, training files are held out."""
    if root is None:
        raise UserError(f"data.root is not set. {_EXPECTED}")
    if not 0 <= val_fraction < 1:
        raise UserError(f"data.val_fraction must lie in [0, 1), got {val_fraction}.")
    folder = Path(root)
    files: dict[str, list[Path]] = {"train": [], "val": [], "test": []}
    strays = []
    for path in entries(folder):
        if split := split_of(path):
            clouds, others = list_files(entries(path))
            files[split] += clouds
            strays += others
        else:
            strays.append(path)
    for split in ("test",) if test_only else ("train", "test"):
        if not files[split]:
            raise UserError(f"Found no point-cloud files in {folder / split}. {_EXPECTED}")
    note_ignored(strays, folder)
    if test_only:
        return {**files, "train": [], "val": []}
    if val_fraction and not files["val"]:
        files["train"], files["val"] = _hold_out(files["train"], folder, val_fraction, seed)
    return files


def _hold_out(
    paths: list[Path], root: Path, fraction: float, seed: int
) -> tuple[list[Path], list[Path]]:
    # Whole files, because neighbouring crops of one scan are too alike to validate each other.
    count = max(1, round(fraction * len(paths)))
    if count >= len(paths):
        raise UserError(
            f"data.val_fraction={fraction} holds out whole files, and leaves none of the "
            f"{len(paths)} for training. Lower it, or split the scans into more files."
        )
    ranked = sorted(paths, key=lambda path: digest((seed, path.relative_to(root).as_posix())))
    held = sorted(ranked[:count])
    more = f" and {count - 1} more" if count > 1 else ""
    note(f"validating on {held[0].relative_to(root)}{more}")
    return sorted(ranked[count:]), held
