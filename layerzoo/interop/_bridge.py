"""Runs a function of arrays on tensors, sharing memory both ways."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from layerzoo.interop._arguments import call


class Bridge(ABC):
    """Converts between one device's tensors and its array library, with grad mode off."""

    array_types: tuple[type[Any], ...]
    array_name: str

    @abstractmethod
    def to_array(self, tensor: Tensor) -> Any: ...

    @abstractmethod
    def to_tensor(self, array: Any, inputs: Sequence[Any]) -> Tensor: ...

    def run(
        self,
        function: Callable[..., Any],
        inputs: Sequence[Any],
        keywords: Sequence[str],
        name: str,
    ) -> Tensor | tuple[Tensor, ...]:
        arrays = [self.to_array(v) if isinstance(v, Tensor) else v for v in inputs]
        result = call(function, arrays, keywords)
        if isinstance(result, (tuple, list)):
            return tuple(self._convert_result(array, inputs, name) for array in result)
        return self._convert_result(result, inputs, name)

    def _convert_result(self, array: Any, inputs: Sequence[Any], name: str) -> Tensor:
        if not isinstance(array, self.array_types):
            raise TypeError(
                f"{name} must return a {self.array_name} or a tuple of them, got "
                f"{type(array).__name__}; numpy.zeros(shape, like=x) and numpy.asarray(values, "
                "like=x) make the right kind on either device"
            )
        # Torch can't express a negative stride, and DLPack aborts the process on one.
        for stride in array.strides:
            if stride < 0 or stride % array.itemsize:
                return self.to_tensor(array.copy(), inputs)
        return self.to_tensor(array, inputs)


class NumpyBridge(Bridge):
    array_types = (numpy.ndarray, numpy.generic)
    array_name = "NumPy array"

    def to_array(self, tensor: Tensor) -> numpy.ndarray:
        array = tensor.numpy()
        array.setflags(write=False)
        return array

    def to_tensor(self, array: Any, inputs: Sequence[Any]) -> Tensor:
        array = numpy.asarray(array)
        if array.flags.writeable:
            return torch.from_numpy(array)
        # Views of the inputs are read-only, as the inputs are.
        view = as_view_of_input(array, array.ctypes.data, inputs)
        return torch.from_numpy(array.copy()) if view is None else view


def torch_dtype(dtype: numpy.dtype) -> torch.dtype:
    return getattr(torch, dtype.name)


def element_strides(array: Any) -> list[int]:
    return [stride // array.itemsize for stride in array.strides]


def as_view_of_input(array: Any, address: int, inputs: Sequence[Any]) -> Tensor | None:
    """`array` as a view of the input whose memory it shares, so that autograd knows of it."""
    for tensor in inputs:
        if not isinstance(tensor, Tensor) or tensor.dtype != torch_dtype(array.dtype):
            continue
        storage = tensor.untyped_storage()
        offset = address - storage.data_ptr()
        if 0 <= offset < storage.nbytes():
            return tensor.as_strided(array.shape, element_strides(array), offset // array.itemsize)
    return None
