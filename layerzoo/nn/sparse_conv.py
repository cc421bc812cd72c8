"""Convolutions and pooling over the occupied cells of a grid."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from layerzoo.nn._fusing import BATCH_NORMS, is_stock, kernel_activation
from layerzoo.nn._statistics import uses_batch
from layerzoo.nn.batch_norm_act import BatchNormAct
from layerzoo.nn.sparse_tensor import SparseTensor, VoxelGrid
from layerzoo.ops._checks import as_count, check_choice, check_floats
from layerzoo.ops._transforms import is_transformed
from layerzoo.ops._windows import pool_windows
from layerzoo.ops.convolve import convolve_and_normalize, convolve_neighbors, product_type
from layerzoo.ops.neighbor_table import NeighborTable
from layerzoo.ops.voxel_neighbors import PerAxis, Window, centred_window, make_window


class _Convolution(nn.Module):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        window: Window,
        bias: bool,
        norm: nn.Module | None,
    ) -> None:
        super().__init__()
        self.in_channels = as_count("in_channels", in_channels, 1)
        self.out_channels = as_count("out_channels", out_channels, 1)
        self.window = window
        slots = math.prod(window.kernel_size)
        self.weight = nn.Parameter(torch.empty(slots, in_channels, out_channels))
        self.bias = nn.Parameter(torch.empty(out_channels)) if bias else None
        self.norm = norm
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """As `Conv3d` starts."""
        bound = (self.weight.shape[0] * self.in_channels) ** -0.5
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, {_describe(self.window)}"

    def _convolve(
        self,
        features: Tensor,
        table: NeighborTable,
        transposed: bool,
        grid: VoxelGrid,
        residual: Tensor | None,
    ) -> SparseTensor:
        weight, norm = self.weight, self.norm
        check_floats("features", features, "V", self.in_channels)
        if residual is not None:
            check_floats("residual", residual, grid.coords.shape[0], self.out_channels)
        slope = _slope_if_fused(norm)
        if slope is not None and (
            residual is None or residual.dtype == product_type(features, weight)
        ):
            batch_norm: Any = norm._modules["norm"]  # type: ignore[union-attr]
            out = convolve_and_normalize(
                features, table, weight, self.bias, transposed, batch_norm, residual, slope
            )
            return SparseTensor(out, grid)
        out = convolve_neighbors(features, table, weight, self.bias, transposed=transposed)
        if residual is None:
            return SparseTensor(out if norm is None else norm(out), grid)
        if isinstance(norm, BatchNormAct):
            return SparseTensor(norm(out, residual), grid)
        return SparseTensor((out if norm is None else norm(out)) + residual, grid)


def _slope_if_fused(norm: Any) -> float | None:
    """The leaky ReLU's slope, if all of `norm` can run inside the convolution's kernel."""
    if torch.is_grad_enabled() or is_transformed() or not is_stock(norm, BatchNormAct):
        return None
    children = norm._modules
    if not is_stock(children["norm"], *BATCH_NORMS) or uses_batch(children["norm"]):
        return None
    slope, is_gelu = kernel_activation(children["activation"]) or (None, False)
    return None if is_gelu else slope


def _grid_of(name: str, x: SparseTensor, window: Window) -> VoxelGrid:
    if not isinstance(x, SparseTensor):
        raise TypeError(f"{name} must be a SparseTensor, got {type(x).__name__}")
    if (axes := x.grid.coords.shape[1]) != len(window.stride):
        raise ValueError(
            f"{name} must have {len(window.stride)} axes, got {axes}; set the layer's dimensions"
        )
    return x.grid


def _checked_dimensions(dimensions: int) -> int:
    if as_count("dimensions", dimensions, 1) > 3:
        raise ValueError(f"dimensions must be 1, 2 or 3, got {dimensions}")
    return dimensions


def _describe(window: Window) -> str:
    return ", ".join(f"{name}={sizes}" for name, sizes in window._asdict().items())


class SubmanifoldConv(_Convolution):
    """A convolution whose outputs are the cells of its inputs.

    The weight is `(K, in_channels, out_channels)`, with taps in the order of `voxel_neighbors`.
    Sizes are one integer, or one for each axis.

    Args:
        in_channels: width of the features.
        out_channels: width of the result.
        kernel_size: of the window, which is centred at `kernel_size // 2`.
        dilation: the step between taps.
        bias: whether to add one.
        norm: a module for the (V, C) result. A `BatchNormAct` adds the residual before its
            activation, and in eval mode under `no_grad` it runs inside the convolution's kernel.
        dimensions: of the grid, up to 3.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis = 3,
        *,
        dilation: PerAxis = 1,
        bias: bool = True,
        norm: nn.Module | None = None,
        dimensions: int = 3,
    ) -> None:
        window = centred_window(_checked_dimensions(dimensions), kernel_size, dilation)
        super().__init__(in_channels, out_channels, window, bias, norm)

    def forward(self, x: SparseTensor, residual: Tensor | None = None) -> SparseTensor:
        """`residual` is (V, out_channels)."""
        grid = _grid_of("x", x, self.window)
        return self._convolve(x.features, grid._own_table(self.window), False, grid, residual)


class _StridedConvolution(_Convolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis = 2,
        stride: PerAxis = 2,
        padding: PerAxis = 0,
        *,
        dilation: PerAxis = 1,
        bias: bool = True,
        norm: nn.Module | None = None,
        dimensions: int = 3,
    ) -> None:
        window = make_window(
            _checked_dimensions(dimensions), kernel_size, stride, padding, dilation
        )
        super().__init__(in_channels, out_channels, window, bias, norm)

    def _to_reached_cells(self, x: SparseTensor, transposed: bool) -> SparseTensor:
        outputs = _grid_of("x", x, self.window)._reached(self.window, transposed)
        table = x.grid._table_to(outputs, self.window, transposed)
        return self._convolve(x.features, table, True, outputs, None)


class SparseConv(_StridedConvolution):
    """`Conv3d` on every output cell whose window holds an input, on a grid without bounds.

    Output `o` reads `o * stride - padding + tap * dilation`; the other arguments are those of
    `SubmanifoldConv`. Inputs that share a cell are summed. Finding the outputs waits for a GPU
    once, unless they are the grid's `coarser` level: kernel 2, stride 2, no padding.
    """

    def forward(self, x: SparseTensor) -> SparseTensor:
        return self._to_reached_cells(x, False)


class TransposedConv(_StridedConvolution):
    """`ConvTranspose3d`, which makes every cell that an input writes to. It waits for a GPU once.

    Input `i` writes to `i * stride - padding + tap * dilation`; the arguments are `SparseConv`'s.
    """

    def forward(self, x: SparseTensor) -> SparseTensor:
        return self._to_reached_cells(x, True)


class InverseConv(_StridedConvolution):
    """`TransposedConv` on the cells of a finer grid alone: the way back up a U-Net.

    It shares its table with the `SparseConv` of the same sizes that came down.
    """

    def forward(
        self, x: SparseTensor, skip: SparseTensor, residual: Tensor | None = None
    ) -> SparseTensor:
        """The result lies on the grid of `skip`, whose features aren't read."""
        coarse, fine = _grid_of("x", x, self.window), _grid_of("skip", skip, self.window)
        return self._convolve(
            x.features, fine._table_to(coarse, self.window), False, fine, residual
        )


class SparsePool(nn.Module):
    """The max, mean or sum of the inputs in each window, on the cells that `SparseConv` gives.

    Empty cells take no part. `stride` defaults to `kernel_size`.
    """

    def __init__(
        self,
        kernel_size: PerAxis = 2,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        *,
        dilation: PerAxis = 1,
        reduce: str = "max",
        dimensions: int = 3,
    ) -> None:
        super().__init__()
        check_choice("reduce", reduce, ("max", "mean", "sum"))
        stride = kernel_size if stride is None else stride
        dimensions = _checked_dimensions(dimensions)
        self.window = make_window(dimensions, kernel_size, stride, padding, dilation)
        self.reduce = reduce

    def forward(self, x: SparseTensor) -> SparseTensor:
        grid = _grid_of("x", x, self.window)
        outputs = grid._reached(self.window)
        sides = grid.coords, grid.offsets, outputs.coords, outputs.offsets
        pooled = pool_windows(x.features, *sides, self.window, self.reduce, grid._distinct)
        return SparseTensor(pooled, outputs)

    def extra_repr(self) -> str:
        return f"{_describe(self.window)}, reduce={self.reduce!r}"
