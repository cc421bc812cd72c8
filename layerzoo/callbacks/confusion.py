"""The confusion matrix of a test."""

import os
import sys
from pathlib import Path

import numpy as np
from lightning.pytorch import Callback, LightningModule, Trainer

from layerzoo.storage import csv_text, png_of, write_atomically
from layerzoo.tasks import Classification

_MOST_CLASSES_WITH_NUMBERS = 25


class Confusion(Callback):
    """Writes a classifier's or segmenter's test as `folder`/confusion.csv and confusion.png."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = Path(folder)

    def on_test_end(self, trainer: Trainer, task: LightningModule) -> None:
        if isinstance(task, Classification) and task.confusion is not None:
            counts = task.confusion.numpy()
            names = task.class_names or list(map(str, range(len(counts))))
            if trainer.is_global_zero:
                rows = ([name, *row] for name, row in zip(names, counts.tolist(), strict=True))
                table = csv_text([["true \\ predicted", *names], *rows])
                write_atomically(self._folder / "confusion.csv", table)
                write_atomically(self._folder / "confusion.png", _picture(counts, _drawable(names)))


def _drawable(names: list[str]) -> list[str]:
    """A name with a letter that the font lacks gives way to its number."""
    from matplotlib.font_manager import FontProperties, findfont, get_font

    letters = get_font(findfont(FontProperties())).get_charmap()
    shown = [n if all(ord(c) in letters for c in n) else f"#{i}" for i, n in enumerate(names, 1)]
    if replaced := [f"{new} is {old}" for old, new in zip(names, shown, strict=True) if old != new]:
        legend = ", ".join(replaced)
        print(f"note: the font lacks some letters, so in confusion.png {legend}", file=sys.stderr)
    return shown


def _picture(confusion: np.ndarray, class_names: list[str]) -> bytes:
    """A PNG of what became of each true class (a row), in percent."""
    from matplotlib.figure import Figure

    count = len(class_names)
    percent = 100 * confusion / confusion.sum(axis=1, keepdims=True).clip(min=1)
    side = min(3 + 0.45 * count, 24)
    figure = Figure(figsize=(side, side), layout="constrained")
    axes = figure.subplots()
    axes.imshow(percent, cmap="Blues", vmin=0, vmax=100)
    axes.set_xticks(range(count), class_names, rotation=45, ha="right", parse_math=False)
    axes.set_yticks(range(count), class_names, parse_math=False)
    axes.set(xlabel="predicted", ylabel="true", title="Percent of each true class")
    if count <= _MOST_CLASSES_WITH_NUMBERS:
        for row, column in np.argwhere(confusion):
            value = percent[row, column]
            color = "white" if value > 60 else "black"
            axes.text(column, row, f"{value:.1f}", ha="center", va="center", color=color)
    return png_of(figure)
