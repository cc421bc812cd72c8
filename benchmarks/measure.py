"""Times a call and finds its peak memory."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, TypedDict

import torch

_ROUND_SECONDS = 0.01
_ROUNDS = 15


class Measurement(TypedDict):
    milliseconds: float
    megabytes: float | None  # of torch's allocator, beyond the inputs; on a GPU only


def measure(calls: Sequence[Callable[[], Any]], device: torch.device) -> list[Measurement]:
    """Medians over rounds of warm back-to-back calls, so host time counts where it limits.

    The calls take turns, round by round, so that a slow spell of the host hits them alike.
    """
    estimates = [_estimate(call, device) for call in calls]
    repeats = [max(1, round(_ROUND_SECONDS / estimate)) for estimate in estimates]
    rounds = [
        [_seconds_per_call(call, count, device) for call, count in zip(calls, repeats, strict=True)]
        for _ in range(_ROUNDS if min(estimates) < 0.05 else 3)
    ]
    return [
        {"milliseconds": statistics.median(times) * 1e3, "megabytes": _peak_megabytes(call, device)}
        for call, *times in zip(calls, *rounds, strict=True)
    ]


def _estimate(call: Callable[[], Any], device: torch.device) -> float:
    _seconds_per_call(call, 1, device)  # builds and compiles
    seconds = _seconds_per_call(call, 1, device)
    return _seconds_per_call(call, 5, device) if seconds < _ROUND_SECONDS else seconds


def _seconds_per_call(call: Callable[[], Any], repeats: int, device: torch.device) -> float:
    if device.type != "cuda":
        began = time.perf_counter()
        for _ in range(repeats):
            call()
        return (time.perf_counter() - began) / repeats
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / repeats


def _peak_megabytes(call: Callable[[], Any], device: torch.device) -> float | None:
    if device.type != "cuda":
        return None
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 2**20
