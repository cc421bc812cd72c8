"""`layerzoo predict`: labels point-cloud files with a checkpoint."""

import argparse
import atexit
import gc
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from layerzoo.errors import UserError
from layerzoo.signals import Stopped, stop_on_signals

if TYPE_CHECKING:
    from layerzoo.inference.batch import Input
    from layerzoo.inference.predictor import Predictor
    from layerzoo.inference.survey import Job


def main(argv: list[str]) -> int:
    options = _parser().parse_intermixed_args(argv)
    atexit.register(gc.freeze)  # or the exit spends half a second collecting torch's objects
    try:
        with stop_on_signals():
            return _predict(options)
    except Stopped as stop:
        raise Stopped(
            stop.number, "The finished files are saved; --skip-existing goes on."
        ) from None


def _predict(options: argparse.Namespace) -> int:
    from layerzoo.data.files import note
    from layerzoo.inference import survey
    from layerzoo.inference.batch import find_inputs, printable
    from layerzoo.inference.events import Display
    from layerzoo.inference.predictor import Predictor

    place = survey.Place.of()
    devices = survey.choose_devices(options.devices, options.device, place)
    load = partial(Predictor, options.checkpoint, trust=options.trust)
    predictor = load(device=devices[0] if len(devices) == 1 else "cpu")
    inputs = find_inputs(options.files, options.out)
    job = _job(predictor, inputs, options)
    share = survey.deal(inputs, place.size)[place.rank]
    if place.size > 1:
        note(f"task {place.rank} of {place.size} takes {len(share)} of {len(inputs)} files")

    with Display(share, with_bar=place.rank == 0) as display:
        pending = job.pending(share, display)
        if len(devices) == 1:
            job.run(predictor, pending, display)
        else:
            survey.run_on_devices(job, load, pending, devices, display)
    if line := job.finish():
        print(printable(line, sys.stdout.encoding or "utf-8"))
    if display.failed and len(share) > 1:
        print(f"{display.failed} of {len(share)} files failed.", file=sys.stderr)
    return 2 if display.failed else 0


def _job(predictor: "Predictor", inputs: "list[Input]", options: argparse.Namespace) -> "Job":
    from layerzoo.inference.classify_files import ClassifyFiles
    from layerzoo.inference.predictor import segmenter_of
    from layerzoo.inference.results import LabelOptions
    from layerzoo.inference.segment_files import SegmentFiles

    if predictor.label_field is not None:
        field = predictor.label_field if options.field is None else options.field
        trained = segmenter_of(predictor).preprocessing
        label_files = trained is not None and trained.label_files
        labels = LabelOptions(field, options.confidence, options.keep_classes, label_files)
        return SegmentFiles(inputs, options.out, labels, options.skip_existing, options.scratch)
    if options.field is not None or options.keep_classes:
        raise UserError(
            f"{options.checkpoint} is a classifier, which writes no labels into files. "
            "Leave out --field and --keep-classes."
        )
    return ClassifyFiles(inputs, options.out, options.skip_existing)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="layerzoo predict",
        description="Label files with a checkpoint and its own preprocessing. A classifier writes "
        "predictions.csv. A segmenter writes each file again, with a label for every point, "
        "and a picture of it.",
    )
    add = parser.add_argument
    add("checkpoint", type=Path, help="a checkpoint, or a run folder")
    add("files", type=Path, nargs="+", metavar="FILE", help="point-cloud files, or folders of them")
    add("--out", type=Path, required=True, metavar="DIR", help="the folder for the results")
    add("--skip-existing", action="store_true", help="skip files that already have a result")
    add("--device", help="such as cpu or cuda:1 (default: the GPU, if there is one)")
    add("--devices", metavar="N|LIST",
        help="spread the files over several: a number, GPUs such as 0,2, or auto")  # fmt: skip
    add("--trust", action="append", default=[], metavar="PACKAGE",
        help="a package or module of your own whose code the checkpoint may run")  # fmt: skip
    add = parser.add_argument_group("segmentation").add_argument
    add("--field", metavar="NAME", help="where labels go (default: the field trained on)")
    add("--confidence", action="store_true", help="add a field with each label's probability")
    add("--keep-classes", type=_codes, default=(), metavar="CODES",
        help="points that have one of these codes keep it, such as 7,18")  # fmt: skip
    add("--scratch", type=Path, metavar="DIR",
        help="where a large scan's tiles wait (default: the folder for the results)")  # fmt: skip
    return parser


def _codes(text: str) -> tuple[int, ...]:
    try:
        codes = tuple(int(code) for code in text.strip("[] ").replace(",", " ").split())
    except ValueError:
        codes = ()
    if not codes or any(abs(code) >= 2**63 for code in codes):
        raise argparse.ArgumentTypeError(f"expected whole numbers such as 7,18, got {text!r}")
    return codes
