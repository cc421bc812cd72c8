"""Layers whose backward pass makes again what is quick to make and takes much room to keep."""

from functools import partial

import torch
from torch import Tensor, nn

from layerzoo.nn._fusing import is_stock
from layerzoo.nn._nodes import is_eager, made_again
from layerzoo.nn._row_layers import RowLinear
from layerzoo.nn.sparse_conv import InverseConv, SubmanifoldConv
from layerzoo.nn.sparse_tensor import SparseTensor
from layerzoo.ops.convolve import convolve_neighbors
from layerzoo.ops.voxel_neighbors import find_voxels


class Stem(SubmanifoldConv):
    """Doesn't keep its table, which at 125 slots is eight times as large as its result."""

    def forward(self, x: SparseTensor, residual: Tensor | None = None) -> SparseTensor:
        coords, offsets = x.grid.coords, x.grid.offsets
        search = partial(find_voxels, coords, coords, offsets, offsets, self.window)
        with made_again(x.grid._own_table(self.window)._rows, search):
            return super().forward(x, residual)


class LeanInverseConv(InverseConv):
    """Doesn't keep its norm's input: with a kernel as large as the stride, a row has one tap."""

    def forward(
        self, x: SparseTensor, skip: SparseTensor, residual: Tensor | None = None
    ) -> SparseTensor:
        if self.norm is None or residual is not None or not torch.is_grad_enabled():
            return super().forward(x, skip, residual)
        arguments = x.features, skip.grid._table_to(x.grid, self.window), self.weight, self.bias
        rows = convolve_neighbors(*arguments)
        with made_again(rows, partial(convolve_neighbors, *arguments)):
            return skip.with_features(self.norm(rows))


class LinearNorm(nn.Sequential):
    """A `RowLinear` and a norm, which doesn't keep its input."""

    def forward(self, input: Tensor) -> Tensor:
        linear, norm = self
        rows = linear(input)
        if not is_eager() or not is_stock(linear, RowLinear):  # A hook would run twice.
            return norm(rows)
        with made_again(rows, partial(linear, input)):
            return norm(rows)
