"""A small model and data sources of a user's own, with faults that the environment switches on."""

import json
import os
import signal
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

from layerzoo.data import CloudSet, Splits, StreamedSet


class PointMlp(nn.Module):
    def __init__(self, num_classes: int, width: int = 8, norm: bool = True, dropout: float = 0.25):
        super().__init__()
        self.lift = nn.Linear(3, width, bias=False)
        self.norm = nn.BatchNorm1d(width) if norm else nn.Identity()
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(width, num_classes)
        self.steps = 0
        self.fault, _, step = os.environ.get("FAULT", "").partition("@")
        self.fault_step = int(step or 0)
        if self.fault == "unused_parameter":
            self.unused = nn.Parameter(torch.zeros(1))

    def forward(self, points, features=None):
        if self.training and not torch.compiler.is_compiling():
            self.steps += 1
            points = self._observe(points)
        hidden = self.norm(self.lift(points).flatten(0, 1)).relu()
        logits = self.head(self.dropout(hidden.unflatten(0, points.shape[:2]).mean(dim=1)))
        if self.fault == "infinite_once" and self.training and self.steps == self.fault_step:
            return {"output": logits, "loss": torch.tensor(torch.inf)}
        return logits

    def _observe(self, points):
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        if log := os.environ.get("BATCH_LOG"):
            with open(f"{log}{rank}", "a") as file:
                print(json.dumps(points[:, 0].tolist()), file=file)
        if not self.fault or self.steps < self.fault_step:
            return points
        if self.fault == "nan":
            return points * torch.nan
        if self.fault == "memory":
            torch.empty(2**46, device=points.device)
        if self.fault == "interrupt":
            signal.raise_signal(signal.SIGINT)
        if self.fault == "preempt":
            signal.raise_signal(signal.SIGUSR2)
        if self.fault == "terminate_last_rank" and rank == 1:
            signal.raise_signal(signal.SIGTERM)
        if self.fault == "kill_last_rank" and rank == 1:
            signal.raise_signal(signal.SIGKILL)
        if self.fault == "kill_in_save":
            os.fsync = _die_half_way
        if self.fault == "read_back":
            points.sum().item()
        if self.fault == "linger":
            Path(f"{os.environ['PID_FILE']}{rank}").write_text(str(os.getpid()))
            for _ in range(10_000):
                time.sleep(0.05)
        return points


def _die_half_way(descriptor):
    os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
    signal.raise_signal(signal.SIGKILL)


def _blob(label, rng, num_points):
    return (
        np.eye(3)[label % 3] * (1 + label // 3)
        + rng.normal(0, 0.6, 3)
        + rng.normal(0, 0.1, (num_points, 3))
    )


def _blobs(count, classes, num_points, seed):
    rng, labels = np.random.default_rng(seed), np.arange(count) % classes
    return CloudSet(np.stack([_blob(label, rng, num_points) for label in labels]), labels)


class StreamedBlobs(StreamedSet):
    def __init__(self, count, classes, num_points):
        self.count, self.classes, self.num_points = count, classes, num_points

    def __len__(self):
        return self.count

    def sample(self, index, rng):
        return _blob(index % self.classes, rng, self.num_points), index % self.classes


def load_blobs(
    num_points: int,
    names: tuple[str, ...] = ("a", "b", "c"),
    train_size: int = 32,
    test_size: int = 23,
    labels: int | None = None,
    streamed: bool = False,
):
    classes = labels or len(names)
    if streamed:
        sets = (StreamedBlobs(size, classes, num_points) for size in (train_size, test_size))
    else:
        sets = (_blobs(size, classes, num_points, size) for size in (train_size, test_size))
    return Splits(*sets, list(names))


class TinyDecoder(nn.Module):
    def __init__(self, num_points: int):
        super().__init__()
        self.lift, self.head = nn.Linear(3, 4), nn.Linear(4, 3 * num_points)

    def forward(self, points):
        return self.head(self.lift(points).amax(dim=1)).unflatten(1, (-1, 3))
