"""Times a call and finds its peak memory."""

import statistics
import time
from collections.abc import Callable
from typing import Any, TypedDict

import torch

_ROUND_SECONDS = 0.01
_ROUNDS = 9


class Measurement(TypedDict):
    milliseconds: float
    megabytes: float | None  # of torch's allocator, beyond the inputs; on a GPU only


def measure(call: Callable[[], Any], device: torch.device) -> Measurement:
    """The median over rounds of warm back-to-back calls, so host time counts where it limits."""
    _seconds_per_call(call, 1, device)  # builds and compiles
    estimate = _seconds_per_call(call, 1, device)
    if estimate < _ROUND_SECONDS:
        estimate = _seconds_per_call(call, 5, device)
    repeats = max(1, round(_ROUND_SECONDS / estimate))
    rounds = _ROUNDS if estimate < 0.05 else 3
    median = statistics.median(_seconds_per_call(call, repeats, device) for _ in range(rounds))
    return {"milliseconds": median * 1e3, "megabytes": _peak_megabytes(call, device)}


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
