"""Writes a labelled file and its picture, here or in a process of its own.

LAZ is compressed with the interpreter locked, which would stall the thread that feeds the GPU.
Nothing here imports torch, so that process starts at once.
"""

import gc
import multiprocessing
import signal
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

from layerzoo import io
from layerzoo.atomic import atomic_write
from layerzoo.errors import UserError
from layerzoo.signals import ignoring_interrupts


@dataclass(frozen=True)
class Picture:
    """The arguments of `preview_picture`."""

    points: np.ndarray
    labels: np.ndarray
    counts: np.ndarray
    classes: dict[str, int]
    title: str


Part = dict[str, np.ndarray] | Picture
"""The new fields of the next points or, after the last, the picture."""

_MORE, _END, _GIVE_UP = "more", "end", "give up"


def picture_of(target: Path) -> Path:
    return target.with_name(f"{target.name}.png")


def write_result(plan: io.CopyPlan, parts: Iterable[Part]) -> None:
    def chunks() -> Iterator[dict[str, np.ndarray]]:
        for part in parts:
            if isinstance(part, Picture):
                from layerzoo.inference.preview import preview_picture

                # Before the cloud is in place, which --skip-existing takes to mean all is there.
                with atomic_write(picture_of(plan.target)) as stream:
                    stream.write(preview_picture(**vars(part)))
            else:
                yield part

    try:
        plan.write(chunks())
    except OSError as error:
        raise UserError(f"can't write {plan.target}: {error.strerror}") from error


class WritingProcess:
    """Runs `write_result`. It ends, and leaves no partial file, when this process does."""

    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,))
        with ignoring_interrupts(), theirs:
            self._process.start()

    def write(self, plan: io.CopyPlan, parts: Iterable[Part]) -> None:
        self._send(plan)
        try:
            for part in parts:
                if (reply := self._receive()) != _MORE:
                    break
                self._send(part)
            else:
                reply = self._finish(_END)
        except BaseException:
            with suppress(UserError):
                self._finish(_GIVE_UP)
            raise
        if isinstance(reply, BaseException):
            raise reply

    def close(self) -> None:
        self._connection.close()
        self._process.join()

    def _finish(self, message: str) -> object:
        while (reply := self._receive()) == _MORE:
            self._send(message)
        return reply

    def _send(self, message: object) -> None:
        with suppress(ConnectionError):  # The next `_receive` says so.
            self._connection.send(message)

    def _receive(self) -> object:
        try:
            return self._connection.recv()
        except (EOFError, ConnectionError) as error:
            raise UserError("the process that writes the results was killed") from error


class _GivenUp(Exception):
    pass


def _serve(connection: Connection) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)  # The parent gets them too, and says when to stop.
    from layerzoo.inference.preview import preview_picture

    # The first picture loads fonts and modules, for which there is time now and not at the end.
    preview_picture(np.eye(3), np.zeros(3, int), np.array([3, 0]), {"class": 0}, "scan")
    gc.freeze()

    def parts() -> Iterator[Part]:
        while True:
            connection.send(_MORE)
            if not isinstance(part := connection.recv(), str):
                yield part
            elif part == _END:
                return
            else:
                raise _GivenUp

    with suppress(EOFError, OSError):
        while True:
            plan = connection.recv()
            try:
                write_result(plan, parts())
            except Exception as error:
                connection.send(error)
            else:
                connection.send(None)
