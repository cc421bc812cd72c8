"""Submanifold 3×3×3 convolution, its table and voxelising, on batches of four turned scenes."""

import importlib
import math
from collections.abc import Callable, Iterator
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


def _peer_input(spconv: Any, features: Tensor, grid: VoxelGrid) -> Any:
    clouds = torch.repeat_interleave(grid.offsets.diff())
    indices = torch.cat([clouds[:, None], grid.coords], 1).int()
    shape = (grid.coords.amax(0) + 1).tolist()
    return spconv.SparseConvTensor(features, indices, shape, len(grid.offsets) - 1)


def _peer(
    package: str, layer: SubmanifoldConv, x: SparseTensor, upstream: list[Tensor]
) -> Callable[[], Call]:
    def build() -> Call:
        spconv, channels = importlib.import_module(package), layer.in_channels
        theirs = spconv.SubMConv3d(channels, channels, 3, bias=False, indice_key="shared")
        theirs = theirs.to(x.features).train(bool(upstream)).requires_grad_(bool(upstream))
        theirs.weight.data = layer.weight.data.permute(2, 0, 1).reshape(theirs.weight.shape).clone()
        with_table = theirs(_peer_input(spconv, x.features, x.grid))

        def call(features: Tensor, _: Tensor) -> Tensor:
            return theirs(with_table.replace_feature(features)).features

        return as_call(call, x.features, theirs.weight, upstream=upstream)

    return build


def _convolution(name: str, grid: VoxelGrid, channels: int, backward: bool) -> Case:
    device = grid.coords.device
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    layer = SubmanifoldConv(channels, channels, bias=False).to(device, dtype)
    features = torch.randn(len(grid.coords), channels, device=device, dtype=dtype)
    layer.requires_grad_(backward)
    x = SparseTensor(features.requires_grad_(backward), grid)
    upstream = [torch.randn_like(features)] if backward else []
    ours = as_call(lambda *_: layer(x).features, features, layer.weight, upstream=upstream)

    @torch.no_grad()
    def check() -> None:
        index = voxel_neighbors(grid.coords, offsets=grid.offsets).index
        table = index, None, index, None, None, None, True

        def plain(values: Tensor, weight: Tensor, transposed: bool) -> Tensor:
            return convolve.convolve_neighbors(values, weight, None, *table, transposed, False)

        expected: Any = plain(features, layer.weight, False)
        if backward:
            to_weight = convolve.correlate_neighbors(
                features, *upstream, index, False, False, False
            )
            expected = expected, (plain(upstream[0], layer.weight.mT, True), to_weight)
        with torch.enable_grad():  # atol: a float32 sum over 380,000 rows that may cancel
            torch.testing.assert_close(ours(), expected, rtol=2e-3, atol=2e-2 if backward else 1e-4)

    peers = {peer: _peer(package, layer, x, upstream) for peer, package in PEERS.items()}
    op = "SubmanifoldConv" + " + backward" * backward
    return Case(op, f"{name}, C={channels}", ours, check, peers)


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
