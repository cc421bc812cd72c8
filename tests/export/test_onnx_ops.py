"""Each op that has a form of its own in ONNX, against its kernel, on awkward input."""

import math

import pytest
import torch
from torch.testing import assert_close

from layerzoo import ops
from layerzoo.inference.export.inputs import Inputs

onnxruntime = pytest.importorskip("onnxruntime", reason='needs the "onnx" extra')
pytestmark = pytest.mark.slow


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def in_onnx(function, inputs, path):
    from layerzoo.inference.export import onnx_file, writing

    with writing.tracing():
        shapes = (inputs.dynamic_shapes(),)
        program = torch.export.export(Calls(function), inputs.example(), dynamic_shapes=shapes)
        onnx_file.write(program, inputs, path, {})
    session = onnxruntime.InferenceSession(path)

    def run(*tensors):
        arrays = {name: x.numpy() for name, x in zip(inputs.axes(), tensors, strict=True)}
        return [torch.from_numpy(result) for result in session.run(None, arrays)]

    return run


def searches(points, features):
    lengths = points.shape[1] - torch.arange(points.shape[0])
    starts = torch.arange(points.shape[0]) * 2
    half = points[:, ::2]
    return [
        *ops.knn(half, points, 5),
        *ops.knn(points, points, 3, exclude_self=True, lengths=lengths, query_lengths=lengths),
        *ops.knn(features, features, 4),
        *ops.ball_query(half, points, 1.0, 6),
        *ops.ball_query(half, points, 1.5, 6, select="nearest"),
        ops.farthest_point_sample(points, (points.shape[1] + 1) // 2),
        ops.farthest_point_sample(points, 7, start=starts, lengths=lengths),
    ]


def test_searches_and_sampling_break_ties_as_the_kernels_do(tmp_path):
    run = in_onnx(searches, Inputs(features=9, points=20), tmp_path / "model.onnx")
    for clouds, count in [(3, 4), (1, 90), (2, 1100)]:  # fewer points than slots; several chunks
        points = (torch.rand(clouds, count, 3) * 8).floor() / 2
        features = (torch.rand(clouds, count, 9) * 3).floor() + 100
        points[0, 0, 1], points[-1, 2, 0], features[0, 1, 5] = math.nan, math.inf, math.nan
        assert_close(run(points, features), searches(points, features), rtol=0, atol=0)


def test_a_tiny_constant_is_not_optimized_away(tmp_path):
    run = in_onnx(lambda x: 1 / (x + 1e-8), Inputs(features=0, points=20), tmp_path / "model.onnx")
    assert_close(run(torch.zeros(1, 1, 3)), [torch.full((1, 1, 3), 1e8)])


def voxel_tables(points, offsets):
    fine = ops.voxelize(points, [0.5, 1, 0.25], offsets=offsets, levels=2)
    found = []
    for level in (fine, fine.coarser):
        found += [level.coords, level.offsets, level.index]
    coords, starts = fine.coords, fine.offsets
    strided = [3, 2, 2, 2, 2, 2, 1, 0, 0, 1, 1, 1]
    coarse = fine.coarser.coords, starts, fine.coarser.offsets
    return [
        *found,
        fine.coarser.pool(fine.pool(points, "first"), "sum"),
        ops.voxel_neighbors(coords // 2, (3, 1, 2), offsets=starts, dilation=(2, 1, 1)).index,
        torch.ops.layerzoo.voxel_neighbors(coords, *coarse, strided, True),
        *ops.serialize(coords + 40, offsets=starts),
    ]


def test_voxels_their_tables_and_curves_are_those_of_the_kernels(tmp_path):
    run = in_onnx(voxel_tables, Inputs(features=0, points=20, packed=True), tmp_path / "model.onnx")
    for lengths in ([150], [40, 0, 1, 300]):
        points = torch.randn(sum(lengths), 3)
        points[3, 0], points[-1] = math.nan, torch.tensor([70_000.0, 3, 900])
        offsets = torch.tensor([0, *lengths]).cumsum(0)
        assert_close(run(points, offsets), voxel_tables(points, offsets), rtol=0, atol=0)
