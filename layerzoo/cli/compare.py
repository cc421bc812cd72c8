"""`layerzoo compare`: finished runs in one table."""

import argparse
import sys
from pathlib import Path

from layerzoo.errors import UserError
from layerzoo.runner import tables
from layerzoo.runner.comparison import compare_runs
from layerzoo.runner.run_folder import RunFolder


def run(options: argparse.Namespace) -> int:
    paths = dict.fromkeys(path for folder in options.folders for path in _runs_in(folder))
    runs = [RunFolder(path) for path in paths]
    if not runs:
        raise UserError("compare takes run folders, and these are files. Name their folders.")
    finished = [run for run in runs if run.result.is_file()]
    if not finished:
        raise UserError("None of these runs has finished: none has a result.json.")
    for run in runs:
        if run not in finished:
            print(f"Left out {run.path}: it has not finished.", file=sys.stderr)
    print(getattr(tables, f"as_{options.format}")(compare_runs(finished)), end="")
    return 0


def _runs_in(folder: Path) -> list[Path]:
    if folder.is_file():  # a shell pattern such as sweep/* also matches the saved tables
        return []
    runs = [path.parent.resolve() for path in sorted(folder.rglob("config.yaml"))]
    if not runs:
        raise UserError(f"{folder} holds no run: there is no config.yaml in or under it.")
    return runs
