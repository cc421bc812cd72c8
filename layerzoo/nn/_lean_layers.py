"""Layers that train with their norm as one node, and keep less for the backward pass."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from layerzoo.nn._fusing import is_stock
from layerzoo.nn._nodes import Norm, is_eager, norm_of
from layerzoo.nn._normed_product import Convolving, Multiplying, normed_product
from layerzoo.nn._row_layers import RowLinear, as_computed
from layerzoo.nn.sparse_conv import InverseConv, SparseConv, SubmanifoldConv, _Convolution
from layerzoo.nn.sparse_tensor import SparseTensor, VoxelGrid
from layerzoo.ops import convolve
from layerzoo.ops.neighbor_table import NeighborTable
from layerzoo.ops.voxel_neighbors import own_table


class _Lean(_Convolution):
    """Doesn't keep its norm's input: with a kernel as large as the stride, a row has one tap."""

    def _product(
        self, table: NeighborTable, grid: VoxelGrid, transposed: bool, tf32: bool
    ) -> Convolving:
        return Convolving(lambda: table, transposed, tf32, is_kept=False)

    def _convolve(
        self,
        features: Tensor,
        table: NeighborTable,
        transposed: bool,
        grid: VoxelGrid,
        residual: Tensor | None,
    ) -> SparseTensor:
        norm = _training_norm(self._modules.get("norm"), features.dtype)
        if not norm or residual is not None or self.bias is not None:
            return super()._convolve(features, table, transposed, grid, residual)
        weight = self.weight
        x = convolve._checked(features, table, weight, None, transposed)
        product = self._product(table, grid, transposed, convolve.allows_tf32(x))
        first = product._replace(table=lambda: table)
        return SparseTensor._of(
            normed_product((first, product, norm), x, *norm.affine, weight), grid
        )


class LeanSparseConv(_Lean, SparseConv):
    pass


class LeanInverseConv(_Lean, InverseConv):
    pass


class Stem(_Lean, SubmanifoldConv):
    """Doesn't keep its table, which at 125 slots is eight times as large as its result."""

    def _product(
        self, table: NeighborTable, grid: VoxelGrid, transposed: bool, tf32: bool
    ) -> Convolving:
        search = partial(own_table, grid.coords, grid.offsets, self.window, grid._distinct)
        return Convolving(search, transposed, tf32, is_kept=True)


class LinearNorm(nn.Sequential):
    """A `RowLinear` and a `BatchNormAct`."""

    keeps_product = True

    def forward(self, input: Tensor) -> Tensor:
        layer, outer = self
        own = layer._parameters
        weight, bias = own.get("weight"), own.get("bias")
        norm = _training_norm(outer, input.dtype)
        if not norm or not is_stock(layer, RowLinear) or weight is None:
            return outer(layer(input))
        product = Multiplying(self.keeps_product)
        weights = (weight,) if bias is None else (weight, bias)
        return normed_product((product, product, norm), as_computed(input), *norm.affine, *weights)


def _training_norm(outer: Any, dtype: torch.dtype) -> Norm | None:
    norm = torch.is_grad_enabled() and is_eager() and norm_of(outer, dtype)
    return norm if norm and norm.training else None
