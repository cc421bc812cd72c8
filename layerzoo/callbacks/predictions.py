"""The test's result for each sample."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from layerzoo.storage import csv_text, write_atomically
from layerzoo.tasks.repeats import own_samples
from layerzoo.tasks.totals import gather


class Predictions(Callback):
    """Writes `folder`/test_predictions.csv: a row for each test sample of a `Task`, in order.

    A classifier's rows hold the label, the prediction and their probabilities; those of other
    tasks hold the sample's scores.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._path = Path(folder, "test_predictions.csv")
        self._batches: list[tuple[int, int, dict[str, Any]]] = []

    def on_test_batch_end(
        self,
        trainer: Trainer,
        task: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if isinstance(outputs, Mapping) and outputs.get("samples"):
            self._batches.append((dataloader_idx, batch_idx, outputs["samples"]))

    def on_test_end(self, trainer: Trainer, task: LightningModule) -> None:
        # A DistributedSampler deals single samples to the ranks, and CloudDataModule whole batches.
        by_sample = own_samples(trainer.test_dataloaders) is not None
        rank, placed = trainer.global_rank, []
        for loader, step, columns in self._batches:
            for place, row in enumerate(zip(*(c.tolist() for c in columns.values()), strict=True)):
                key = (loader, step, place, rank) if by_sample else (loader, step, rank, place)
                placed.append((key, dict(zip(columns, row, strict=True))))
        self._batches = []
        everyone = gather(placed, all_ranks=trainer.world_size > 1)
        rows = [row for _, row in sorted(item for part in everyone for item in part)]
        if not rows or not trainer.is_global_zero:
            return
        splits = getattr(getattr(trainer, "datamodule", None), "splits", None)
        names = getattr(getattr(splits, "test", None), "names", ())
        classes = dict(enumerate(getattr(task, "class_names", ())))
        for number, row in enumerate(rows):
            named = {
                key: classes.get(row[key], row[key]) for key in {"label", "predicted"} & {*row}
            }
            rows[number] = {"sample": names[number] if len(names) else number, **row, **named}
        write_atomically(self._path, csv_text([rows[0], *(row.values() for row in rows)]))
