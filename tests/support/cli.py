"""Runs the command line inside the test process."""

import contextlib
import io
import json
from dataclasses import dataclass
from pathlib import Path

from layerzoo.cli import main

QUICK = ("trainer.accelerator=cpu", "trainer.max_epochs=1", "data.batch_size=8")
TINY_SHAPES = ("data.train_size=32", "data.test_size=11", "data.num_points=32")


@dataclass
class Outcome:
    status: int
    out: str
    err: str


def run_cli(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main([str(argument) for argument in arguments])
    return Outcome(status, out.getvalue(), err.getvalue())


def train(folder, *overrides):
    """One epoch on the CPU, unless `overrides` say otherwise. Returns result.json."""
    outcome = run_cli("train", f"output_dir={folder}", *QUICK, *overrides)
    assert outcome.status == 0, outcome.err
    return json.loads((Path(folder) / "result.json").read_text())


def refusal(*arguments):
    """The one message of a command that must end as a user's mistake."""
    outcome = run_cli(*arguments)
    assert outcome.status == 2, outcome.err or outcome.out
    assert outcome.err.count("error: ") == 1 and "Traceback" not in outcome.err, outcome.err
    return outcome.err
