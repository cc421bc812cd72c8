"""`layerzoo evaluate`: scores a checkpoint on a test set."""

import argparse

from layerzoo.runner.evaluation import evaluate


def run(options: argparse.Namespace) -> int:
    evaluate(options.checkpoint, options.overrides, options.config_dir, options.trust, options.json)
    return 0
