"""Draws a confusion matrix."""

import io

import numpy as np
from matplotlib.figure import Figure

_MOST_CLASSES_WITH_NUMBERS = 25


def confusion_picture(confusion: np.ndarray, class_names: list[str]) -> bytes:
    """A PNG of what became of each true class (a row), in percent of its points."""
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
    stream = io.BytesIO()
    figure.savefig(stream, format="png", dpi=110)
    return stream.getvalue()
