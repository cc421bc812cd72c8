"""How much a device has room for, and the way back from it."""

import math

import numpy as np
import torch
from torch import Tensor


def free_bytes(device: torch.device) -> float:
    """What torch could still allocate on a GPU. Infinite for other devices, which don't say."""
    if device.type != "cuda":
        return math.inf
    free, total = torch.cuda.mem_get_info(device)
    index = torch.cuda.current_device() if device.index is None else device.index
    allowed = torch.cuda.get_per_process_memory_fraction(index) * total
    room = min(free + torch.cuda.memory_reserved(device), allowed)
    return max(0, room - torch.cuda.memory_allocated(device))


def is_out_of_memory(error: BaseException) -> bool:
    # Our kernels can raise only plain RuntimeErrors through the stable ABI.
    said = isinstance(error, RuntimeError) and any(
        words in str(error) for words in ("out of memory", "can't allocate memory")
    )
    return said or isinstance(error, MemoryError | torch.OutOfMemoryError)


def on_host(tensor: Tensor) -> np.ndarray:
    if tensor.device.type == "cpu":
        return tensor.numpy()
    # Into NumPy's memory, which comes in huge pages: filling small ones takes longer than the copy.
    array = np.empty(tensor.shape, torch.empty(0, dtype=tensor.dtype).numpy().dtype)
    torch.from_numpy(array).copy_(tensor)
    return array


def release_cache(device: torch.device) -> None:
    """Between stages whose tensors differ in size, and would each keep a cache of their own."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
