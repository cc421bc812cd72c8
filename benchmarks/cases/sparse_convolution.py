"""Submanifold 3×3×3 convolution, its table and voxelising, on batches of four turned scenes."""

import importlib
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.case import Call, Case, Setup, as_call
from layerzoo.nn import SparseTensor, SubmanifoldConv, VoxelGrid
from layerzoo.ops import voxel_neighbors, voxelize
from layerzoo.reference import convolve, voxels

BATCHES = {"sweeps": ("sweep", 0.05), "scans": ("scan", 0.15)}
PEERS = {"spconv": "spconv.pytorch", "spconv-triton": "spconv_triton.pytorch"}


def turned_scenes(setup: Setup, source: str, clouds: int = 4) -> tuple[Tensor, Tensor]:
    """Packed copies of a scene, 23 degrees apart about z, that each start at 0; and offsets."""
    scene = setup.clouds(source)[0].double()
    copies = []
    for cloud in range(clouds):
        cos, sin = math.cos(math.radians(23 * cloud)), math.sin(math.radians(23 * cloud))
        turned = scene @ scene.new_tensor([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])
        copies.append(turned - turned.amin(0))
    return torch.cat(copies), torch.arange(clouds + 1, device=setup.device) * len(scene)


def _timed(function: Callable[..., Tensor], *inputs: Tensor, upstream: list[Tensor]) -> Call:
    """Waking autograd's thread can take 0.5 ms, which a network pays once a step."""
    call = as_call(function, *inputs, upstream=upstream)
    return torch.autograd.set_multithreading_enabled(False)(call) if upstream else call


def _ours(weight: Tensor, x: SparseTensor, upstream: list[Tensor]) -> Call:
    layer = SubmanifoldConv(*weight.shape[1:], bias=False)
    layer.weight = torch.nn.Parameter(weight.to(x.features), requires_grad=bool(upstream))
    upstream = [grad.to(x.features) for grad in upstream]
    return _timed(lambda *_: layer(x).features, x.features, layer.weight, upstream=upstream)


def _peer(package: str, weight: Tensor, x: SparseTensor, upstream: list[Tensor]) -> Call:
    spconv, grid, channels = importlib.import_module(package), x.grid, weight.shape[1]
    layer = spconv.SubMConv3d(channels, channels, 3, bias=False, indice_key="shared")
    layer = layer.to(x.features).train(bool(upstream)).requires_grad_(bool(upstream))
    layer.weight.data = weight.permute(2, 0, 1).reshape(layer.weight.shape).contiguous()
    indices = torch.cat([torch.repeat_interleave(grid.offsets.diff())[:, None], grid.coords], 1)
    shape, clouds = (grid.coords.amax(0) + 1).tolist(), len(grid.offsets) - 1
    with_table = layer(spconv.SparseConvTensor(x.features, indices.int(), shape, clouds))

    def convolve(features: Tensor, _: Tensor) -> Tensor:
        return layer(with_table.replace_feature(features)).features

    return _timed(convolve, x.features, layer.weight, upstream=upstream)


def _other_modes(weight: Tensor, x: SparseTensor, upstream: list[Tensor]) -> dict[str, Call]:
    def as_type(dtype: torch.dtype) -> Call:
        return _ours(
            weight, x.with_features(x.features.detach().to(dtype).requires_grad_()), upstream
        )

    def switched(call: Call, switch: Callable[[Any], object], on: Any, off: Any) -> Call:
        return lambda: (switch(on), call(), switch(off))

    clouds = torch.repeat_interleave(x.grid.offsets.diff())
    order = (clouds + torch.rand(len(clouds), device=clouds.device).double()).argsort()
    shuffled = SparseTensor(x.features, VoxelGrid(x.grid.coords[order], x.grid.offsets))
    precision, fixed = torch.set_float32_matmul_precision, torch.use_deterministic_algorithms
    return {
        "ours, bfloat16": as_type(torch.bfloat16),
        "ours, TF32": switched(as_type(torch.float32), precision, "high", "highest"),
        "ours, deterministic": switched(as_type(torch.float16), fixed, True, False),
        "ours, shuffled": _ours(weight, shuffled, upstream),
    }


def _check_exactly(weight: Tensor, x: SparseTensor, upstream: list[Tensor]) -> None:
    """On the inputs' signs, whose sums over 380,000 rows are the same in any order."""
    weight, features = weight.sign(), x.features.detach().sign()
    upstream = [grad.sign() for grad in upstream]
    index = voxel_neighbors(x.grid.coords, offsets=x.grid.offsets).index
    table = index, None, index, None, None, None, True
    expected: Any = convolve.convolve_neighbors(features, weight, None, *table, False, False)
    for grad in upstream:
        of_features = convolve.convolve_neighbors(grad, weight.mT, None, *table, True, False)
        of_weight = convolve.correlate_neighbors(features, grad, *table, False, False, False)
        expected = expected, (of_features, of_weight)
    ours = _ours(weight, x.with_features(features.requires_grad_(bool(upstream))), upstream)
    torch.testing.assert_close(ours(), expected, rtol=0, atol=0)


def _convolution(name: str, grid: VoxelGrid, channels: int, backward: bool) -> Case:
    on_gpu = grid.coords.is_cuda
    features = torch.randn(len(grid.coords), channels, device=grid.coords.device)
    features = features.half() if on_gpu else features
    weight = (torch.randn(27, channels, channels) / (27 * channels) ** 0.5).to(features)
    x = SparseTensor(features.detach().requires_grad_(backward), grid)
    upstream = [torch.randn_like(features)] if backward else []
    ours, check = _ours(weight, x, upstream), partial(_check_exactly, weight, x, upstream)
    peers = {peer: partial(_peer, package, weight, x, upstream) for peer, package in PEERS.items()}
    modes = _other_modes(weight, x, upstream) if on_gpu and backward else {}
    op = "SubmanifoldConv" + " + backward" * backward
    return Case(op, f"{name}, C={channels}", ours, check, peers, modes)


def _table(name: str, grid: VoxelGrid) -> Case:
    coords, offsets = grid.coords, grid.offsets

    def check() -> None:
        window = [3] * 3 + [1] * 9
        expected = voxels.voxel_neighbors(coords, coords, offsets, offsets, window, False)
        assert voxel_neighbors(coords, offsets=offsets).index.equal(expected)

    def with_row_order() -> Any:
        return voxel_neighbors(coords, offsets=offsets)._prepare(True, False, False)

    return Case("voxel_neighbors", name, with_row_order, check)


def _voxelization(points: Tensor, size: float, offsets: Tensor) -> Case:
    def check() -> None:
        expected = voxels.voxelize(points, [size] * 3, offsets, 1)[1][0]
        assert voxelize(points, size, offsets=offsets).index.equal(expected)

    def plain() -> Any:
        clouds = torch.repeat_interleave(offsets.diff(), output_size=len(points))
        x, y, z = (points / size).floor().long().unbind(1)
        return (clouds << 60 | x << 40 | y << 20 | z).unique(return_inverse=True)

    ours = as_call(lambda: voxelize(points, size, offsets=offsets))
    return Case("voxelize", "sweeps", ours, check, {"eager torch": lambda: plain})


def cases(setup: Setup) -> Iterator[Case]:
    for name, (source, size) in BATCHES.items():
        points, offsets = turned_scenes(setup, source)
        grid = VoxelGrid.of(voxelize(points, size, offsets=offsets))
        if name == "sweeps":
            yield _voxelization(points.float(), size, offsets)
        yield _table(name, grid)
        for channels in (32, 64, 128, 256) if setup.device.type == "cuda" else (64,):
            for backward in (False, True):
                yield _convolution(name, grid, channels, backward)
