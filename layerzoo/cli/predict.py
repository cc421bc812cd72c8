"""`layerzoo predict`: labels point-cloud files with a checkpoint."""

import argparse
import sys
from pathlib import Path

from layerzoo.errors import UserError


def main(argv: list[str]) -> int:
    options = _parser().parse_intermixed_args(argv)

    from layerzoo.inference import Predictor
    from layerzoo.inference.batch import find_inputs
    from layerzoo.inference.classify_files import classify_files
    from layerzoo.inference.segment_files import LabelOptions, segment_files

    predictor = Predictor(options.checkpoint, trust=options.trust, device=options.device)
    inputs = find_inputs(options.files, options.out)
    if predictor.task == "segmentation":
        labels = LabelOptions(options.field, options.confidence, options.keep_classes)
        failed = segment_files(predictor, inputs, options.out, labels, options.skip_existing)
    elif options.field is not None or options.keep_classes:
        raise UserError(
            f"{options.checkpoint} is a classifier, which writes no labels into files. "
            "Leave out --field and --keep-classes."
        )
    else:
        failed = classify_files(predictor, inputs, options.out, options.skip_existing)
    if failed and len(inputs) > 1:
        print(f"{failed} of {len(inputs)} files failed.", file=sys.stderr)
    return 2 if failed else 0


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
    add("--trust", action="append", default=[], metavar="PACKAGE",
        help="a package or module of your own whose code the checkpoint may run")  # fmt: skip
    add = parser.add_argument_group("segmentation").add_argument
    add("--field", metavar="NAME", help="where labels go (default: the field trained on)")
    add("--confidence", action="store_true", help="add a field with each label's probability")
    add("--keep-classes", type=_codes, default=(), metavar="CODES",
        help="points that have one of these codes keep it, such as 7,18")  # fmt: skip
    return parser


def _codes(text: str) -> tuple[int, ...]:
    try:
        codes = tuple(int(code) for code in text.strip("[] ").replace(",", " ").split())
    except ValueError:
        codes = ()
    if not codes or any(abs(code) >= 2**63 for code in codes):
        raise argparse.ArgumentTypeError(f"expected whole numbers such as 7,18, got {text!r}")
    return codes
