"""CuPy on torch's device, stream and memory."""

import functools
import importlib
import importlib.metadata
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from layerzoo.interop._bridge import Bridge, as_view_of_input, element_strides, torch_dtype

# dtype.name is computed in Python on every access.
_torch_dtype = functools.cache(torch_dtype)


class CupyBridge(Bridge):
    """Both libraries work on one stream, so nothing needs to wait.

    While the function runs, CuPy allocates from torch in this thread. Results are then ordinary
    tensors, which `record_stream`, CUDA graphs and torch's memory statistics all know, and no
    second pool holds memory back from the model.
    """

    array_name = "CuPy array"

    def __init__(self, device: torch.device) -> None:
        cupy = import_cupy()

        class TorchMemory(cupy.cuda.UnownedMemory):  # type: ignore[name-defined]
            storage: torch.UntypedStorage

        self.array_types = (cupy.ndarray,)
        self._cupy = cupy
        self._device = device
        self._memory_type = TorchMemory
        self._streams: dict[int, Any] = {}

    def run(
        self,
        function: Callable[..., Any],
        inputs: Sequence[Any],
        keywords: Sequence[str],
        name: str,
    ) -> Tensor | tuple[Tensor, ...]:
        cuda = self._cupy.cuda
        with cuda.Device(self._device.index), self._stream(), cuda.using_allocator(self._allocate):
            return super().run(function, inputs, keywords, name)

    def to_array(self, tensor: Tensor) -> Any:
        # A bare capsule skips the protocol's stream handshake, which one stream doesn't need.
        return self._cupy.from_dlpack(to_dlpack(tensor))

    def to_tensor(self, array: Any, inputs: Sequence[Any]) -> Tensor:
        pointer = array.data
        memory = pointer.mem
        if isinstance(memory, self._memory_type):
            offset = (pointer.ptr - memory.ptr) // array.itemsize
            tensor = torch.empty(0, dtype=_torch_dtype(array.dtype), device=self._device)
            return tensor.set_(memory.storage, offset, array.shape, element_strides(array))
        if array.size == 0:
            return torch.empty(array.shape, dtype=_torch_dtype(array.dtype), device=self._device)
        view = as_view_of_input(array, pointer.ptr, inputs)
        return torch.from_dlpack(array) if view is None else view

    def _stream(self) -> Any:
        handle = torch._C._cuda_getCurrentRawStream(self._device.index)
        if handle not in self._streams:
            stream = torch.cuda.current_stream(self._device)
            self._streams[handle] = self._cupy.cuda.Stream.from_external(stream)
        return self._streams[handle]

    def _allocate(self, size: int) -> Any:
        storage = torch.UntypedStorage(size, device=self._device)
        memory = self._memory_type(storage.data_ptr(), size, None, self._device.index)
        memory.storage = storage
        return self._cupy.cuda.MemoryPointer(memory, 0)


def import_cupy() -> Any:
    """Imports CuPy, or says which build of it this torch needs."""
    if torch.version.cuda is None:
        raise ImportError("array ops on a GPU need a CUDA build of torch, and CuPy")
    release = int(torch.version.cuda.split(".")[0])
    wanted = f"cupy-cuda{release}x"
    fix = f'pip install "{wanted}>=14" ml_dtypes'
    if installed := _installed_builds():
        fix = f"pip uninstall {' '.join(installed)} && {fix}"
    if others := [name for name in installed if name != wanted]:
        raise ImportError(f"{others[0]} doesn't match torch's CUDA {release}. Run: {fix}")
    try:
        cupy = importlib.import_module("cupy")
    except ImportError as error:
        raise ImportError(f"array ops on CUDA need a working CuPy. Run: {fix}") from error
    if int(cupy.__version__.split(".")[0]) < 14:
        raise ImportError(f"array ops need CuPy 14 or newer, got {cupy.__version__}. Run: {fix}")
    return cupy


def _installed_builds() -> list[str]:
    installed = []
    for name in ("cupy-cuda11x", "cupy-cuda12x", "cupy-cuda13x"):
        if any(importlib.metadata.distributions(name=name)):
            installed.append(name)
    return installed
