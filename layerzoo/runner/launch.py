"""Runs a job on this node's ranks, and sees that they end together.

Ranks are forked from a server process that has imported the trainer once, so each is fresh, yet
none pays for the imports. They send their failures here, where one is reported.
"""

import contextlib
import multiprocessing
import os
import pkgutil
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection, wait
from typing import Any

from layerzoo.runner.failure import Failure, explain
from layerzoo.runner.world import World
from layerzoo.signals import ignoring_interrupts, stop_on_signals

_GRACE_SECONDS = 5
_PRELOADED = ["layerzoo.runner.run", "matplotlib.figure", "torch._dynamo"]


def launch(entry: str, ranks: list[World], *job: Any, isolate: bool = False) -> None:
    """Call `entry`, a "module:function", as `function(world, *job)` on each rank."""
    running: dict[Connection, Any] = {}
    with stop_on_signals():
        if len(ranks) == 1 and not isolate:
            return pkgutil.resolve_name(entry)(ranks[0], *job)
        context = _context()
        try:
            for world in ranks:
                ours, theirs = context.Pipe()
                arguments = entry, job, world, dict(os.environ), theirs
                process = context.Process(target=_rank, args=arguments, name=f"Rank {world.rank}")
                process.start()
                running[ours] = process
                theirs.close()
            _wait_for(running)
        finally:
            _stop(running)


def _context() -> Any:
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    from multiprocessing import forkserver

    # Under joblib, a child is told to use its start method, and so must know it.
    joblib = ["joblib.externals.loky"] if "joblib" in sys.modules else []
    forkserver.set_forkserver_preload([*_PRELOADED, *joblib])
    with ignoring_interrupts():  # or Ctrl-C during the server's imports prints their traceback
        forkserver.ensure_running()
    return multiprocessing.get_context("forkserver")


def _rank(entry: str, job: Any, world: World, env: dict[str, str], parent: Connection) -> None:
    os.environ.clear()
    os.environ.update(env)
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=parent.close)  # or a worker would hide this rank's death
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    failure = None
    try:
        launch(entry, [world], *job)
    except BaseException as error:
        failure = explain(error)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    with contextlib.suppress(OSError):  # a full disk must not hide its own report
        sys.stdout.flush()
    parent.send(failure)
    for worker in multiprocessing.active_children():
        worker.kill()
    os._exit(0)  # without the exit handlers, which may wait for ranks that are gone


def _end_with(parent: Connection) -> None:
    """Leave no rank behind if the launcher is killed."""
    wait([parent])
    os._exit(1)


def _wait_for(running: dict[Connection, Any]) -> None:
    """Raises the failure that came first."""
    secondary = None
    while running and (ready := wait(list(running), _GRACE_SECONDS if secondary else None)):
        for pipe in [pipe for pipe in running if pipe in ready]:
            failure = _outcome(pipe, running.pop(pipe))
            if failure and not failure.secondary:
                raise failure
            secondary = secondary or failure
    if secondary:
        raise secondary


def _outcome(pipe: Connection, process: Any) -> Failure | None:
    with pipe, contextlib.suppress(EOFError, ConnectionError):
        try:
            return pipe.recv()
        finally:
            process.join(_GRACE_SECONDS)  # until it has let go of its device
    code = process.exitcode or 0
    cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else "ended unexpectedly"
    hint = " The machine may have run out of memory." if "SIGKILL" in cause else ""
    return Failure(1, f"error: {process.name} {cause}.{hint}")


def _stop(running: dict[Connection, Any]) -> None:
    """Ask, then insist: a rank that waits for a lost peer in NCCL never runs its handler."""
    for end in ("terminate", "kill"):
        waiting = [pipe for pipe in running if not pipe.poll()]
        for pipe in waiting:
            getattr(running[pipe], end)()
        deadline = time.monotonic() + _GRACE_SECONDS
        for pipe in waiting:
            pipe.poll(max(0, deadline - time.monotonic()))
    for pipe, process in running.items():
        pipe.close()
        process.join(_GRACE_SECONDS)
