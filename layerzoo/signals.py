"""SIGTERM and Ctrl-C as one exception.

A rank stops where it is and saves nothing: last.ckpt already holds the latest finished epoch, the
only point from which a run resumes exactly. So ranks need not agree on a step, which would cost a
synchronisation in every one.
"""

import contextlib
import functools
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_received: list[int] = []


class Stopped(BaseException):
    def __init__(self, number: int, advice: str = "") -> None:
        super().__init__(number, advice)
        self.number, self.advice = number, advice


def install() -> None:
    if threading.current_thread() is threading.main_thread():
        for number in _SIGNALS:
            signal.signal(number, functools.partial(_handle, os.getpid()))


def check() -> None:
    """Raise again, should a destructor or a library have swallowed the exception."""
    if _received:
        raise Stopped(_received[0])


def _handle(process: int, number: int, frame: FrameType | None) -> None:
    if os.getpid() != process:  # a forked worker inherits the handler
        os._exit(128 + number)
    if not _received:  # a second signal must not cut the clean-up short
        _received.append(number)
        check()


@contextlib.contextmanager
def stop_on_signals() -> Iterator[None]:
    """After a signal, any failure counts as the stop: peers and workers are dying of it too."""
    before = {number: signal.getsignal(number) for number in _SIGNALS}
    _received.clear()
    install()
    report = threading.excepthook  # a loader's thread fails when its workers are gone
    threading.excepthook = lambda failure: None if _received else report(failure)
    try:
        yield
    except Exception:
        check()
        raise
    finally:
        threading.excepthook = report
        if threading.current_thread() is threading.main_thread():
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)


@contextlib.contextmanager
def ignoring_interrupts() -> Iterator[None]:
    """A process started meanwhile goes on ignoring Ctrl-C, until it sets a handler."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGINT, signal.SIG_IGN)
            stack.callback(signal.signal, signal.SIGINT, before or signal.SIG_DFL)
        yield
