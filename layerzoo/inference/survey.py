"""Spreads the files of a survey over the tasks of a launcher, and over the devices of each task."""

import heapq
import io
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import redirect_stderr, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, Protocol

import torch

from layerzoo.errors import UserError
from layerzoo.inference.batch import Input, size_of
from layerzoo.inference.events import Display, Event, Failed, Tell
from layerzoo.inference.predictor import Predictor, usable_device
from layerzoo.processes import end_with_parent
from layerzoo.signals import Stopped, ignoring_interrupts, stop_on_signals

_MOST_DEVICES = 256


class Job(Protocol):
    """What is done with each file. It travels to the process of each device."""

    def pending(self, share: list[Input], tell: Tell) -> list[Input]: ...
    def run(self, predictor: Predictor, share: list[Input], tell: Tell) -> None: ...
    def finish(self) -> str | None: ...


@dataclass(frozen=True)
class Place:
    """This process among those that torchrun or srun started. They never talk to each other."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0

    @classmethod
    def of(cls, env: Mapping[str, str] = os.environ) -> "Place":
        # A batch script and an interactive shell have the job's SLURM_NTASKS too, but are alone.
        tasks = "SLURM_NTASKS" if "SLURM_STEP_ID" in env else ""
        tasks = "SLURM_STEP_NUM_TASKS" if "SLURM_STEP_NUM_TASKS" in env else tasks
        if {"RANK", "WORLD_SIZE"} <= env.keys():
            names = "RANK", "WORLD_SIZE", "LOCAL_RANK"
        elif {"SLURM_PROCID", tasks} <= env.keys() and "SLURM_PTY_PORT" not in env:
            names = "SLURM_PROCID", tasks, "SLURM_LOCALID"
        else:
            return cls()
        values = [env.get(name, "0") for name in names]
        if not all(map(str.isdecimal, values)) or int(values[0]) >= int(values[1]):
            said = ", ".join(f"{name}={value}" for name, value in zip(names, values, strict=True))
            raise UserError(f"The launcher's variables name no task: {said}.")
        return cls(*map(int, values))


def choose_devices(devices: str | None, device: str | None, place: Place) -> list[str]:
    """From `--devices`, a number or a list, and `--device`, which then gives only their kind."""
    gpus = torch.cuda.device_count()
    if devices is None:
        if device in (None, "cuda") and gpus and place.size > 1:
            return [f"cuda:{place.local_rank % gpus}"]
        return [str(usable_device(device))]
    kind = device or ("cuda" if gpus else "cpu")
    words = devices.strip("[] ").replace(",", " ").split()
    if devices in ("auto", "all", "-1"):
        names = [f"cuda:{i}" for i in range(gpus)] if kind == "cuda" and gpus else [kind]
    elif devices.isdecimal() and 0 < int(devices) <= _MOST_DEVICES:
        names = [f"cuda:{i}" if kind == "cuda" else kind for i in range(int(devices))]
    elif words and not devices.isdecimal() and len(words) <= _MOST_DEVICES:
        names = [f"cuda:{word}" if word.isdecimal() else word for word in words]
        if device and not all(name.startswith(device) for name in names):
            raise UserError(f"--devices {devices} contradicts --device {device}. Leave one out.")
    else:
        raise UserError(
            f"--devices takes a number from 1 to {_MOST_DEVICES}, a list of GPUs such as 0,2 or "
            f"[0], or auto; got {devices!r}."
        )
    for name in dict.fromkeys(names):
        # A GPU isn't tried here, as that would take some of its memory for good.
        kind, _, number = name.partition(":")
        if kind != "cuda" or not number.isdecimal():
            usable_device(name)
        elif int(number) >= gpus:
            raise UserError(f"Can't use the device {name}: torch sees {gpus} GPUs here.")
    return names


def deal(inputs: list[Input], count: int) -> list[list[Input]]:
    """Shares of about equal size in bytes, each in the given order. Every task finds the same."""
    loads, share_of = [(0, share) for share in range(count)], {}
    for size, _, item in sorted((-size_of(item), str(item.path), item) for item in inputs):
        load, share_of[item] = loads[0]
        heapq.heapreplace(loads, (load - size, share_of[item]))
    shares: list[list[Input]] = [[] for _ in range(count)]
    for item in inputs:
        shares[share_of[item]].append(item)
    return shares


def run_on_devices(
    job: Job,
    load: Callable[..., Predictor],
    pending: list[Input],
    devices: list[str],
    display: Display,
) -> None:
    """A process for each device, since one interpreter can't feed several GPUs."""
    context = multiprocessing.get_context("spawn")
    threads = max(1, torch.get_num_threads() // len(devices))
    workers: dict[Any, tuple[Any, str, list[Input]]] = {}
    try:
        for device, share in zip(devices, deal(pending, len(devices)), strict=True):
            if share:
                ours, theirs = context.Pipe(duplex=False)
                work = job, load, device, threads, share, theirs
                process = context.Process(target=_work, args=work)
                with ignoring_interrupts(), theirs:
                    process.start()
                    workers[ours] = process, device, share
        while workers:
            connection: Any
            for connection in wait(list(workers)):
                try:
                    event = connection.recv()
                except (EOFError, OSError):
                    _report_lost(*workers.pop(connection), display)
                    continue
                if isinstance(event, BaseException):
                    raise event
                display(event)
    finally:
        for process, _, _ in workers.values():
            process.terminate()
        for connection, (process, _, _) in workers.items():
            connection.close()
            process.join()


def _report_lost(process: Any, device: str, share: list[Input], display: Display) -> None:
    process.join()
    for item in share:
        if item in display.unfinished:
            cause = f"the process for {device} ended with status {process.exitcode}"
            display(Failed(item, f"{item.path}: {cause}; --skip-existing goes on from here"))


def _work(
    job: Job,
    load: Callable[..., Predictor],
    device: str,
    threads: int,
    share: list[Input],
    connection: Connection,
) -> None:
    lock = threading.Lock()

    def tell(event: Event | BaseException) -> None:
        with lock, suppress(BrokenPipeError):  # SIGTERM follows, if the parent is gone.
            connection.send(event)

    try:
        with stop_on_signals():
            end_with_parent()
            torch.set_num_threads(threads)
            with redirect_stderr(io.StringIO()):  # The parent has shown the checkpoint's notes.
                predictor = load(device=device)
            job.run(predictor, share, tell)
    except UserError as error:
        tell(error)
    except Stopped as stop:
        sys.exit(128 + stop.number)
