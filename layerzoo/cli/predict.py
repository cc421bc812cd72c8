"""`layerzoo predict`: labels point-cloud files with a checkpoint."""

import argparse
import atexit
import gc
import sys
from functools import partial

from layerzoo.data.files import note
from layerzoo.errors import UserError
from layerzoo.inference import survey
from layerzoo.inference.batch import Input, find_inputs, printable
from layerzoo.inference.classify_files import ClassifyFiles
from layerzoo.inference.events import Display
from layerzoo.inference.predictor import Predictor, segmenter_of
from layerzoo.inference.results import LabelOptions
from layerzoo.inference.segment_files import SegmentFiles
from layerzoo.signals import Stopped, stop_on_signals


def run(options: argparse.Namespace) -> int:
    atexit.register(gc.freeze)  # or the exit spends half a second collecting torch's objects
    try:
        with stop_on_signals():
            return _predict(options)
    except Stopped as stop:
        stop.advice = "The finished files are saved; --skip-existing goes on."
        raise


def _predict(options: argparse.Namespace) -> int:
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


def _job(predictor: Predictor, inputs: list[Input], options: argparse.Namespace) -> survey.Job:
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
