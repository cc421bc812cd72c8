"""Shared by the trainer's tests: a tiny run, and ways to read and start one."""

import csv
import os
import subprocess
import sys
from pathlib import Path

import torch

TESTS = Path(__file__).resolve().parents[1]
TRAIN_PY = TESTS.parent / "train.py"
CONFIGS = TESTS / "training" / "configs"
TINY = ("--config-dir", str(CONFIGS), "model=mlp", "data=blobs")


def weights(folder, name="last"):
    return torch.load(folder / "checkpoints" / f"{name}.ckpt", "cpu", weights_only=True)[
        "state_dict"
    ]


def assert_same_weights(first, second):
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=0)


def history(folder):
    with open(folder / "metrics.csv") as file:
        return [{k: float(v) for k, v in row.items() if v} for row in csv.DictReader(file)]


def start(*arguments, cwd, **env):
    """A Python process in a session of its own, as a shell would start it."""
    path = os.pathsep.join([str(TESTS), str(TESTS.parent), os.environ.get("PYTHONPATH", "")])
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1", **env},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def finish(process, status=0):
    """The output of a process that must end with `status`."""
    try:
        out, err = process.communicate(timeout=300)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, 9)
        raise
    assert process.returncode == status, out + err
    return out, err
