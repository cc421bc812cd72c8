"""A cloud in a packed batch gets what it gets alone, with its indices as rows of the batch."""

import math

import pytest
import torch
from hypothesis import given, settings, strategies
from support.ops import (
    assert_compiles,
    assert_device_assertion,
    assert_graph_replays,
    index_types,
    laid_out,
    layouts,
    sizes,
    values_and_gradients,
)
from support.packed import packed
from torch.testing import assert_close

from layerzoo import ops, reference

lengths = sizes([0, 1, 2, 31, 64, 129, 300])
pairs = strategies.lists(strategies.tuples(lengths, lengths), min_size=1, max_size=5)
real_types = sizes([torch.float32, torch.float64])


def clouds_of(rows, offsets):
    return [cloud[None] for cloud in rows.split(offsets.diff().tolist())]


def joined(indices, offsets):
    starts = offsets[:-1].tolist()
    return torch.cat([i[0].where(i[0] < 0, i[0] + s) for i, s in zip(indices, starts, strict=True)])


def assert_searches_each_cloud(search, query, points, query_offsets, offsets):
    found = search(query, points, query_offsets=query_offsets, offsets=offsets)
    alone = list(map(search, clouds_of(query, query_offsets), clouds_of(points, offsets)))
    assert torch.equal(found.index, joined([one.index for one in alone], offsets))
    assert torch.equal(found[1], torch.cat([one.squared_distance[0] for one in alone]))


SEARCHES = [
    lambda *clouds, **offsets: ops.knn(*clouds, 5, **offsets),
    lambda *clouds, **offsets: ops.knn(*clouds, 40, exclude_self=True, **offsets),
    lambda *clouds, **offsets: ops.ball_query(*clouds, 1.5, 6, **offsets),
    lambda *clouds, **offsets: ops.ball_query(*clouds, 1.5, 35, select="nearest", **offsets),
]


@pytest.mark.parametrize("search", SEARCHES)
@settings(max_examples=12)
@given(pairs, sizes([2, 3, 8]), real_types, index_types, layouts)
def test_searches(device, search, pairs, dimensions, dtype, index_type, layout):
    (query, query_offsets), (points, offsets) = (
        packed(side, dimensions, device, dtype, index_type) for side in zip(*pairs, strict=True)
    )
    points[5::17, 0] = math.nan
    arguments = (laid_out(tensor, layout) for tensor in (query, points, query_offsets, offsets))
    assert_searches_each_cloud(search, *arguments)
    assert_searches_each_cloud(search, points, points, offsets, offsets)


@pytest.mark.parametrize("search", SEARCHES[:2])
@settings(max_examples=12)
@given(pairs, sizes([9, 64]), sizes([torch.bfloat16, torch.float32, torch.float64]))
def test_searches_among_features(device, search, pairs, dimensions, dtype):
    (query, query_offsets), (points, offsets) = (
        packed(side, dimensions, device, dtype) for side in zip(*pairs, strict=True)
    )
    assert_searches_each_cloud(search, query, points, query_offsets, offsets)
    assert_searches_each_cloud(search, points, points, offsets, offsets)


@pytest.mark.parametrize("method", ["scan", "tree"])
@pytest.mark.parametrize("by_index", [False, True])
def test_each_method_of_search_gives_the_references_rows(device, method, by_index):
    query, query_offsets = packed([40, 9, 0, 70], 3, device)
    points, offsets = packed([1100, 0, 33, 700], 3, device)
    arguments = (query, points, query_offsets, offsets, 0.6, 9, by_index, True, method)
    expected = reference.knn.search_rows(*arguments)
    assert_close(torch.ops.layerzoo.search_rows(*arguments), expected, rtol=0, atol=0)


def assert_samples_each_cloud(points, offsets, counts, starts):
    clouds = list(zip(clouds_of(points, offsets), counts, starts, strict=True))
    counts, starts = offsets.new_tensor(counts), offsets.new_tensor(starts)
    alone = [ops.farthest_point_sample(cloud, n, start=start) for cloud, n, start in clouds]
    expected = joined(alone, offsets)
    found = ops.farthest_point_sample(points, counts, start=starts, offsets=offsets)
    assert torch.equal(found, expected)
    room = len(expected) + 3
    found = ops.farthest_point_sample(points, counts, start=starts, offsets=offsets, capacity=room)
    assert found.tolist() == [*expected.tolist(), -1, -1, -1]
    alone = [ops.farthest_point_sample(cloud, 40, start=1) for cloud, _, _ in clouds]
    found = ops.farthest_point_sample(points, 40, start=1, offsets=offsets)
    assert torch.equal(found, joined(alone, offsets))


@given(pairs, sizes([1, 3, 5]), real_types, index_types)
def test_sampling(device, pairs, dimensions, dtype, index_type):
    lengths, counts = zip(*pairs, strict=True)
    points, offsets = packed(lengths, dimensions, device, dtype, index_type)
    points[5::17, 0], points[::3] = math.inf, 0.5
    assert_samples_each_cloud(points, offsets, counts, range(len(pairs)))


@pytest.mark.parametrize(
    "lengths", [[1024, 1025, 2048, 2049, 4096, 4097, 9000], [3, 30000, 0, *[500] * 9, 5000]]
)
def test_sampling_of_clouds_that_take_different_kernels(device, lengths):
    points, offsets = packed(lengths, 3, device)
    assert_samples_each_cloud(points, offsets, [n // 8 for n in lengths], [2] * len(lengths))


def test_the_reference_samples_the_same_rows(device):
    points, offsets = packed([9, 0, 2, 30], 3, device)
    for count, sample_offsets in [(4, None), (12, offsets.new_tensor([0, 3, 4, 7, 11]))]:
        arguments = (points, offsets, count, sample_offsets, 1, None)
        expected = reference.farthest_point_sample.farthest_point_sample_rows(*arguments)
        assert torch.equal(torch.ops.layerzoo.farthest_point_sample_rows(*arguments), expected)


def pipeline(points, features, offsets=None):
    """Every op that takes points or a table, for either kind of batch."""
    batch = {} if offsets is None else {"offsets": offsets}
    index, distance = ops.knn(points, points, 4, **batch)
    near = ops.ball_query(points, points, 1.0, 3, **batch).index
    centres = ops.gather_neighbors(points, ops.farthest_point_sample(points, 5, **batch))
    coarse = {} if offsets is None else {"offsets": 5 * torch.arange(len(offsets)).to(offsets)}
    coarse |= {} if offsets is None else {"query_offsets": offsets}
    maps = [features.mT] * 3
    parts = [
        ops.gather_neighbors(features, index).flatten(-2),
        ops.reduce_neighbors(features, near),
        ops.reduce_neighbors(features, index, "sum", weights=distance),
        ops.interpolate(points + 0.1, centres, centres.sin(), **coarse),
        ops.neighbor_fill(*maps, index[..., 1:2] + 1)[1].mT,
    ]
    return torch.cat(parts, -1)


def leaves(lengths, device, dtype=torch.float32):
    points, offsets = packed(lengths, 3, device, dtype)
    return points.requires_grad_(), torch.randn_like(points).requires_grad_(), offsets


def test_values_and_gradients_are_those_of_each_cloud_alone(device):
    points, features, offsets = leaves([20, 7, 50], device, torch.float64)

    def one_by_one(points, features):
        clouds = map(pipeline, clouds_of(points, offsets), clouds_of(features, offsets))
        return torch.cat([cloud[0] for cloud in clouds])

    expected = values_and_gradients(one_by_one, points, features)
    assert_close(values_and_gradients(pipeline, points, features, offsets), expected)


def test_rows_without_offsets_are_one_cloud(device):
    points, features, _ = leaves([30], device, torch.float64)
    expected = values_and_gradients(lambda p, f: pipeline(p[None], f[None])[0], points, features)
    assert_close(values_and_gradients(pipeline, points, features), expected)


def test_a_batch_of_no_clouds(device):
    points, features, offsets = leaves([], device)
    assert pipeline(points, features, offsets).shape == (0, 24)


@pytest.mark.slow
def test_packed_batches_compile(device):
    def run(points, features, offsets):
        rows = ops.farthest_point_sample(points, 5, offsets=offsets)
        index, distance = ops.knn(points, points, 4, offsets=offsets)
        return ops.gather_neighbors(distance, rows), ops.reduce_neighbors(features, index)

    assert_compiles(run, *leaves([20, 7, 50], device))


def test_counts_of_each_cloud_can_be_exported():
    class Halve(torch.nn.Module):
        def forward(self, points, offsets):
            return ops.farthest_point_sample(points, offsets.diff() // 2, offsets=offsets)

    free = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(Halve(), packed([8, 5], 3, "cpu"), dynamic_shapes=(free, free))
    other = packed([30, 0, 11], 3, "cpu")
    assert torch.equal(program.module()(*other), Halve()(*other))


@pytest.mark.cuda
def test_packed_batches_replay_in_a_graph():
    points, features, offsets = leaves([20, 7, 5000], "cuda")

    def run(points, features):
        rows = ops.farthest_point_sample(
            points, offsets.diff() // 2, offsets=offsets, capacity=2600
        )
        distances = ops.knn(points, points, 3, offsets=offsets).squared_distance
        return ops.gather_neighbors(features, rows), distances / 100

    assert_graph_replays(run, points, features)


ROWS, OFFSETS = torch.zeros(6, 3), torch.tensor([0, 2, 6])
WITH_OFFSETS = [
    lambda offsets: ops.knn(ROWS, ROWS, 2, offsets=offsets),
    lambda offsets: ops.knn(ROWS, ROWS, 2, query_offsets=offsets, offsets=OFFSETS),
    lambda offsets: ops.knn(ROWS.repeat(1, 4), ROWS.repeat(1, 4), 2, offsets=offsets),
    lambda offsets: ops.ball_query(ROWS, ROWS, 1, 2, offsets=offsets),
    lambda offsets: ops.farthest_point_sample(ROWS, 2, offsets=offsets),
    lambda offsets: reference.packed.cloud_slices("offsets", offsets, len(ROWS)),
]


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([2, 4, 6], "offsets must start at 0, got 2"),
        ([0, 7, 6], "offsets must not decrease, got 6 after 7"),
        ([0, 2, 5], "offsets must end at the number of rows, 6, got 5"),
    ],
)
def test_bad_offsets_are_named(offsets, message):
    for call in WITH_OFFSETS:
        with pytest.raises(ValueError, match=message):
            call(torch.tensor(offsets))


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([0, 2, 5], "end at the number of rows"),
        ([0, 4, 2, 6], "not decrease"),
        ([1, 2, 6], "start at 0"),
    ],
)
def test_bad_offsets_stop_a_gpu(offsets, message):
    code = f"x = torch.zeros(6, 3).cuda(); knn(x, x, 2, offsets=torch.tensor({offsets}).cuda())"
    assert_device_assertion(code, f"offsets must {message}")


def sample(count, **options):
    return ops.farthest_point_sample(ROWS, count, offsets=OFFSETS, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.knn(ROWS[None], ROWS[None], 2, offsets=OFFSETS), "offsets go with packed"),
        (lambda: ops.ball_query(ROWS, ROWS, 1, 2, lengths=OFFSETS), "lengths go with padded"),
        (lambda: ops.knn(ROWS[:4], ROWS, 2, offsets=OFFSETS), "query_offsets are needed"),
        (lambda: ops.knn(ROWS, ROWS, 2, query_offsets=OFFSETS), "query_offsets need offsets"),
        (lambda: ops.knn(ROWS, ROWS, 2, offsets=OFFSETS[:0]), r"shape \(B \+ 1,\), got \(0,\)"),
        (lambda: ops.knn(ROWS, ROWS[None], 2), r"points must have shape \(P, 3\)"),
        (lambda: ops.gather_neighbors(ROWS, OFFSETS[None, None]), r"\(Q,\) or \(Q, K\)"),
        (lambda: ops.farthest_point_sample(ROWS[None], 2, offsets=OFFSETS), "go with packed"),
        (lambda: sample(OFFSETS), r"count must have shape \(2,\)"),
        (lambda: sample(torch.tensor([3, -1])), "count must be between 0"),
        (lambda: sample(torch.tensor([1, 3]), capacity=3), "sum of count must be between 0 and 3"),
        (lambda: sample(2, capacity=4), "capacity goes with"),
    ],
)
def test_arguments_that_dont_go_together(call, message):
    with pytest.raises(ValueError, match=message):
        call()
