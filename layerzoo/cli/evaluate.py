"""`layerzoo evaluate`: scores a checkpoint on a test set."""

import argparse
from pathlib import Path


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="layerzoo evaluate",
        description="Score a checkpoint on the test set of the data that it was trained on, or "
        "of other data with the same classes.",
    )
    add = parser.add_argument
    add("checkpoint", type=Path, help="a checkpoint, or a run folder")
    add("overrides", nargs="*", metavar="KEY=VALUE",
        help="data, trainer and votes; output_dir=DIR saves the results")  # fmt: skip
    add("--trust", action="append", default=[], metavar="PACKAGE",
        help="a package or module of your own whose code the checkpoint may run")  # fmt: skip
    add("-cd", "--config-dir", type=Path, action="append", default=[], metavar="DIR",
        help="a folder of your own configs")  # fmt: skip
    add("--json", action="store_true", help="print the result as JSON")
    options = parser.parse_intermixed_args(argv)

    from layerzoo.runner.evaluation import evaluate

    evaluate(options.checkpoint, options.overrides, options.config_dir, options.trust, options.json)
    return 0
