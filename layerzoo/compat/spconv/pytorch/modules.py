"""Containers, and plain modules that take either kind of tensor."""

from collections import OrderedDict
from typing import Any

from torch import Tensor, nn

from layerzoo.compat.spconv.pytorch.core import SparseConvTensor


class SparseModule(nn.Module):
    """Marks a module that takes the sparse tensor, not just its features."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name = name


class _OnFeatures:
    def forward(self, input: Any) -> Any:
        forward = super().forward  # type: ignore[misc]
        if isinstance(input, SparseConvTensor):
            return input.replace_feature(forward(input.features))
        return forward(input)


class SparseBatchNorm(_OnFeatures, nn.BatchNorm1d):
    pass


class SparseReLU(_OnFeatures, nn.ReLU):
    pass


class SparseIdentity(_OnFeatures, nn.Identity):
    pass


def is_spconv_module(module: nn.Module) -> bool:
    return isinstance(module, (SparseModule, _OnFeatures))


def is_sparse_conv(module: nn.Module) -> bool:
    from layerzoo.compat.spconv.pytorch.conv import SparseConvolution  # which imports this file

    return isinstance(module, SparseConvolution)


class SparseSequential(SparseModule):
    """Gives other modules the features alone, and skips them when there are none."""

    def __init__(self, *args: Any, **kwargs: nn.Module) -> None:
        super().__init__()
        is_named = len(args) == 1 and isinstance(args[0], OrderedDict)
        for name, module in (*(args[0].items() if is_named else enumerate(args)), *kwargs.items()):
            self.add(module, str(name))

    def __getitem__(self, index: int) -> Any:
        return list(self._modules.values())[index]

    def __len__(self) -> int:
        return len(self._modules)

    def add(self, module: nn.Module, name: str | None = None) -> None:
        name = str(len(self)) if name is None else name
        if name in self._modules:
            raise KeyError(f"there is a module named {name!r} already")
        self.add_module(name, module)

    def forward(self, input: Any) -> Any:
        module: Any
        for module in self._modules.values():
            if is_spconv_module(module) or not isinstance(input, SparseConvTensor):
                input = module(input)
            elif input.indices.shape[0] > 0:
                input = input.replace_feature(module(input.features))
        return input


class ToDense(SparseModule):
    def forward(self, x: SparseConvTensor) -> Tensor:
        return x.dense()
