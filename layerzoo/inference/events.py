"""What the work on many files reports, and how the terminal shows it."""

import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import TracebackType

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from layerzoo.inference.batch import Input, printable, size_of


@dataclass(frozen=True)
class Noted:
    item: Input
    text: str


@dataclass(frozen=True)
class Advanced:
    item: Input
    share: float
    points: int  # labelled in this file so far


@dataclass(frozen=True)
class Finished:
    item: Input
    text: str


@dataclass(frozen=True)
class Failed:
    item: Input
    text: str  # names the file


Event = Noted | Advanced | Finished | Failed
Tell = Callable[[Event], None]


class Display:
    """Prints a line for each file and note, above one progress bar. Threads may share it."""

    def __init__(self, inputs: list[Input], with_bar: bool = True) -> None:
        self.failed = 0
        self.unfinished = {item: size_of(item) for item in inputs}
        self._count, self._lock = len(inputs), threading.Lock()
        self._latest: dict[Input, Advanced] = {}
        self._points, self._start = 0, time.monotonic()
        console = Console(stderr=True)
        self._bar = Progress(
            TextColumn("{task.description}"),
            BarColumn(),
            TaskProgressColumn(),
            TextColumn("{task.fields[pace]}"),
            TimeRemainingColumn(),
            console=console,
            transient=True,
            refresh_per_second=4,
            speed_estimate_period=600,  # long enough to span the pauses for reading
            redirect_stdout=sys.stdout.isatty(),
            disable=not (with_bar and console.is_terminal),
        )
        self._total = sum(self.unfinished.values())
        self._task = self._bar.add_task(self._heading(), total=self._total, pace="")

    def __enter__(self) -> "Display":
        self._bar.start()
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def __call__(self, event: Event) -> None:
        with self._lock:
            item = event.item
            if isinstance(event, Noted):
                _print(f"note: {item.path}: {event.text}", error=True)
                return
            before = self._latest.get(item, Advanced(item, 0, 0))
            size = self.unfinished[item]
            if isinstance(event, Advanced):
                self._latest[item] = event
                self._points += event.points - before.points
                pace = self._points / max(time.monotonic() - self._start, 1e-3)
                step = size * (event.share - before.share)
                self._bar.update(self._task, advance=step, pace=f"{pace:,.0f} points/s")
                return
            # What was skipped or has failed says nothing about the pace, so it leaves the total.
            self._total -= round(size * (1 - before.share))
            del self.unfinished[item]
            self._bar.update(self._task, total=self._total, description=self._heading())
            if isinstance(event, Failed):
                self.failed += 1
                _print(f"error: {event.text}", error=True)
            else:
                _print(f"{item.path}: {event.text}")

    def _heading(self) -> str:
        return f"{self._count - len(self.unfinished)} of {self._count} files"


def _print(line: str, error: bool = False) -> None:
    stream = sys.stderr if error else sys.stdout
    print(printable(line, stream.encoding or "utf-8"), file=stream, flush=True)
