"""Turns an exception into one message and an exit status."""

import signal
import sys
import traceback
from dataclasses import dataclass

from layerzoo.errors import UserError
from layerzoo.signals import Stopped
from layerzoo.storage import DISK_FULL

_LOST_PEER = ("by peer", "Broken pipe", "remote process exited")


@dataclass
class Failure(Exception):
    status: int
    message: str
    secondary: bool = False
    """This rank failed only because another one had."""

    @property
    def stopped(self) -> bool:
        return self.status in (128 + signal.SIGINT, 128 + signal.SIGTERM)

    def report(self) -> int:
        print(self.message, file=sys.stderr, flush=True)
        return self.status


def explain(error: BaseException) -> Failure:
    if isinstance(error, Failure):
        return error
    if isinstance(error, KeyboardInterrupt):
        error = Stopped(signal.SIGINT)
    if isinstance(error, Stopped):
        message = f"Stopped by {signal.Signals(error.number).name}. {error.advice}"
        return Failure(128 + error.number, message.strip())
    if isinstance(error, UserError):
        return Failure(2, f"error: {error}")
    if isinstance(error, OSError) and error.errno in DISK_FULL:
        where = error.filename or "a log or a temporary file"
        return Failure(2, f"error: Can't write {where}: {error.strerror}. Free some space.")
    if isinstance(error, BrokenPipeError):
        return Failure(1, "error: A pipe that the command writes to was closed, as `| head` does.")
    # Looked up, not imported: an error can't be of a class that was never loaded.
    native = sys.modules.get("layerzoo.native")
    if native and isinstance(error, native.BuildError):
        return Failure(1, f"error: {error}")
    if isinstance(error, RuntimeError) and any(sign in str(error) for sign in _LOST_PEER):
        return Failure(1, "error: Another rank has stopped; its output says why.", secondary=True)
    return Failure(1, "".join(traceback.format_exception(error)).rstrip())
