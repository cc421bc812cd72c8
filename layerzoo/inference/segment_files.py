"""`layerzoo predict` with a segmenter: each file again, labelled, and a picture of it."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

from layerzoo import io
from layerzoo.data.files import note
from layerzoo.errors import UserError
from layerzoo.inference.batch import Input, for_each, identity, prepare_output, printable
from layerzoo.inference.predictor import Predictor, Segmented, compact_codes
from layerzoo.inference.preview import preview_picture
from layerzoo.io.atomic import atomic_write

_CONFIDENCE = "confidence"


@dataclass(frozen=True)
class LabelOptions:
    field: str | None
    confidence: bool
    keep_codes: tuple[int, ...]


def segment_files(
    predictor: Predictor, inputs: list[Input], out: Path, options: LabelOptions, skip_existing: bool
) -> int:
    """Returns how many files failed."""
    field = predictor.label_field if options.field is None else options.field
    if not field or field.lower() in ("x", "y", "z", *[_CONFIDENCE] * options.confidence):
        raise UserError(
            f"The labels can't go into a field called {field!r}. Choose another --field."
        )
    targets = {item: out / _result_name(item.name) for item in inputs}
    for item, target in targets.items():
        # Also where the name differs: scan.pcd must not replace the scan.ply beside it.
        if (folder := identity(target.parent)) and folder == identity(item.path.parent):
            raise UserError(
                f"{out} holds the input {item.path}, and results could overwrite it or its "
                "neighbours. Choose another --out."
            )
    prepare_output(out, [*targets.values(), *map(_picture_of, targets.values())], inputs)
    owners = {target: item for item, target in reversed(targets.items())}

    def segment(item: Input) -> str:
        target = targets[item]
        if owners[target] != item:
            raise UserError(
                f"its result would replace that of {owners[target].path}, as both are called "
                f"{target}; give it another --out"
            )
        if skip_existing and target.is_file():
            return "already done"
        cloud = io.read(item.path)
        _segment_cloud(predictor, cloud, target, field, options)
        return f"{len(cloud):,} points labelled in {target}"

    return for_each(inputs, segment)


def _result_name(name: Path) -> Path:
    return name if io.can_write(name) else name.parent / f"{name.stem}.ply"


def _picture_of(target: Path) -> Path:
    return target.with_name(f"{target.name}.png")


def _segment_cloud(
    predictor: Predictor, cloud: io.PointCloud, target: Path, field: str, options: LabelOptions
) -> None:
    assert predictor.label_field and predictor.class_codes
    existing = _label_values(cloud, field)
    kept, kept_codes = _kept_points(cloud, [predictor.label_field, field], options.keep_codes)
    if options.keep_codes and existing is None and not cloud.field_name(predictor.label_field):
        note(f"{printable(target.stem)} has no labels yet, so --keep-classes keeps nothing in it")
    possible = compact_codes([*predictor.class_codes, *np.unique(kept_codes).tolist()])
    _require_room(target, cloud, field, np.uint8(0))
    _require_room(target, cloud, field, possible, ". --field puts the labels elsewhere")
    if options.confidence:
        _require_room(target, cloud, _CONFIDENCE, np.float32(0.5), ". Leave out --confidence")
        if cloud.field_name(_CONFIDENCE):
            note(f"--confidence replaces the field of that name in {printable(str(target))}")

    result = _predict_with_bar(predictor, cloud, printable(target.name))
    codes = result.codes.astype(np.result_type(result.codes, possible))
    codes[kept] = kept_codes
    if existing is not None and (unplaced := result.labels < 0).any():
        codes = np.where(unplaced, existing, codes)
    labelled = cloud.with_field(field, codes)
    if options.confidence:
        labelled = labelled.with_field(_CONFIDENCE, np.where(kept, 0, result.confidence))

    classes = dict(zip(predictor.class_names, predictor.class_codes, strict=True))
    shown = np.where(kept & (result.labels >= 0), len(classes), result.labels)
    picture = preview_picture(
        cloud.points, shown, classes, predictor.up_axis, printable(target.name)
    )
    # The cloud comes last, because --skip-existing takes it to mean that all is there.
    try:
        with atomic_write(_picture_of(target)) as stream:
            stream.write(picture)
        io.write(target, labelled)
    except OSError as error:
        raise UserError(f"can't write {target}: {error.strerror}") from error


def _require_room(
    target: Path, cloud: io.PointCloud, field: str, values: ArrayLike, advice: str = ""
) -> None:
    try:
        io.check_field(target, cloud, field, values)
    except io.FileFormatError as error:
        raise UserError(f"can't write {error}{advice}") from error


def _label_values(cloud: io.PointCloud, field: str) -> np.ndarray | None:
    name = cloud.field_name(field)
    if name and cloud.fields[name].ndim != 1:
        raise UserError(f"its field {name!r} has several values a point, so it can't be a label")
    if name and cloud.fields[name].dtype.kind not in "biuf":
        raise UserError(
            f"its field {name!r} holds words, not label codes; --field puts the labels elsewhere"
        )
    return cloud.fields[name] if name else None


def _kept_points(
    cloud: io.PointCloud, fields: list[str], codes: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """Which points have one of `codes`, in the first of `fields` that exists, and their codes."""
    for field in fields if codes else ():
        if (values := _label_values(cloud, field)) is not None:
            kept = np.isin(values, codes)
            return kept, values[kept].astype(np.int64)
    return np.zeros(len(cloud), dtype=bool), np.zeros(0, dtype=np.int64)


def _predict_with_bar(predictor: Predictor, cloud: io.PointCloud, name: str) -> Segmented:
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(escape(name), total=None)
        result = predictor(cloud, progress=lambda i, n: bar.update(task, completed=i, total=n))
    assert isinstance(result, Segmented)
    return result
