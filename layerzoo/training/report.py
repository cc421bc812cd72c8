"""What a person sees of a run: progress, curves and the closing summary."""

import csv
import io
import time
from typing import Any

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeRemainingColumn,
)

from layerzoo.storage import write_atomically
from layerzoo.training.run_folder import RunFolder

_SECONDS_BETWEEN_FRAMES = 0.25


class Display:
    """A progress bar on a terminal, and a line for each epoch anywhere."""

    def __init__(self, *, silent: bool, bar: bool) -> None:
        self._silent, self._console = silent, Console()
        self._draws = bar and not silent and self._console.is_terminal
        self._bar: Progress | None = None
        self._done, self._note, self._drawn = 0, "", 0.0

    def say(self, text: str) -> None:
        if not self._silent:
            print(text, flush=True)

    def begin(self, title: str, steps: float) -> None:
        self._done, self._note = 0, ""
        if self._draws:
            columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
            # No refresh thread: it would compete with the steps for the interpreter.
            self._bar = Progress(
                title,
                *columns,
                TextColumn("{task.description}"),
                console=self._console,
                auto_refresh=False,
                transient=True,
            )
            self._bar.add_task("", total=steps)
            self._bar.start()

    def advance(self) -> None:
        self._done += 1
        if self._bar and time.monotonic() - self._drawn > _SECONDS_BETWEEN_FRAMES:
            [task] = self._bar.task_ids
            self._bar.update(task, completed=self._done, description=self._note, refresh=True)
            self._drawn = time.monotonic()

    def show(self, note: str) -> None:
        self._note = note

    def finish(self, line: str) -> None:
        self.close()
        self.say(line)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None


def numbers(results: dict[str, Any]) -> dict[str, float]:
    return {name: value for name, value in results.items() if isinstance(value, int | float)}


def epoch_line(epoch: str, row: dict[str, float], monitor: str) -> str:
    names = dict.fromkeys(
        f"{part}_{n}" for part in ("train", "val") for n in ("loss", "accuracy", monitor)
    )
    figures = (f"{name.replace('_', ' ')} {_short(row[name])}" for name in names if name in row)
    return f"Epoch {epoch}  {'  '.join(figures)}  {row['epoch_time_s']:.1f} s"


def summary(result: dict[str, Any]) -> str:
    lines = {
        f"{part} {name.replace('_', ' ')}": _short(value)
        for part in ("val", "test")
        for name, value in numbers(result.get(part, {})).items()
    }
    lines["checkpoint"] = result["checkpoint"]
    lines["parameters"] = f"{result['parameters']:,}"
    lines["backend"] = result["backend"]
    if result.get("step_time_ms") is not None:
        lines["step time"] = f"{result['step_time_ms']:.2f} ms"
        lines["peak memory"] = f"{result['peak_memory_mb']:.0f} MB"
    width = max(map(len, lines))
    return "\n".join(f"  {name:<{width}}  {value}" for name, value in lines.items())


def write_metrics(folder: RunFolder, rows: list[dict[str, float]]) -> None:
    text = io.StringIO()
    columns = list(dict.fromkeys(name for row in rows for name in row))
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    write_atomically(folder.metrics, text.getvalue())


def plot_curves(folder: RunFolder, rows: list[dict[str, float]], monitor: str) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    columns = {name for row in rows for name in row}
    names = dict.fromkeys(("loss", "accuracy", monitor))
    panels = [name for name in names if {f"train_{name}", f"val_{name}"} & columns]
    figure = Figure(figsize=(4.5 * len(panels), 3.4), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        for part, colour in (("train", "C0"), ("val", "C1")):
            key = f"{part}_{name}"
            if known := [(row["epoch"], row[key]) for row in rows if key in row]:
                axes.plot(*zip(*known, strict=True), ".-", color=colour, label=part)
        axes.set(xlabel="epoch", title=name.replace("_", " "))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        axes.legend()
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=110)
    write_atomically(folder.path / "curves.png", picture.getbuffer())


def _short(value: float) -> str:
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:.2e}" if 0 < abs(value) < 0.001 else f"{value:.4f}"
