import itertools
import math
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.ops import (
    assert_compiles,
    assert_graph_replays,
    assert_twice_differentiable,
    float_types,
    index_types,
    laid_out,
    layouts,
    sizes,
)

from layerzoo.ops import voxel_neighbors, voxelize
from layerzoo.ops.voxel_neighbors import _search
from layerzoo.reference import voxels as reference

LIMIT = 1 << 20
cloud_sizes = st.lists(sizes([0, 1, 31, 150]), min_size=1, max_size=3)


def offsets_of(counts, device="cpu"):
    return torch.tensor([0, *itertools.accumulate(counts)], device=device)


def clouds_of(offsets):
    return torch.repeat_interleave(offsets.diff()).tolist()


def z_order(cell):
    digits = [f"{axis + LIMIT:021b}" for axis in cell]
    return "".join(map("".join, zip(*digits, strict=True)))


def levels_of(voxels):
    while voxels is not None:
        yield voxels
        voxels = voxels.coarser


@given(
    counts=cloud_sizes,
    dimensions=sizes([1, 2, 3]),
    dtype=float_types,
    index_type=index_types,
    layout=layouts,
    spare=sizes([None, 0, 400]),
)
def test_voxels_are_the_distinct_cells_in_z_order(
    device, counts, dimensions, dtype, index_type, layout, spare
):
    points = (torch.randn(sum(counts), dimensions) * 2).to(dtype)
    points[5::40, -1], points[9::50, 0] = math.nan, -math.inf
    offsets, size = offsets_of(counts), [0.5, 0.25, 2][:dimensions]
    members = [
        (cloud, tuple(int(axis) for axis in cell)) if all(map(math.isfinite, cell)) else None
        for cloud, cell in zip(
            clouds_of(offsets), (points.double() / torch.tensor(size)).floor().tolist(), strict=True
        )
    ]
    capacity = None if spare is None else len(set(members) - {None}) + spare
    voxels = voxelize(
        laid_out(points.to(device), layout),
        size,
        offsets=offsets.to(device, index_type),
        capacity=capacity,
        levels=3,
    )
    for level in levels_of(voxels):
        cells = sorted(set(members) - {None}, key=lambda key: (key[0], z_order(key[1])))
        padding = [] if capacity is None else [None] * (capacity - len(cells))
        assert level.coords.dtype == torch.int32
        assert level.coords.tolist() == [list(cell) for _, cell in cells] + [
            [0] * dimensions for _ in padding
        ]
        assert clouds_of(level.offsets) == [cloud for cloud, _ in cells]
        assert level.counts == level.offsets.diff().tolist()
        assert level.index.tolist() == [cells.index(key) if key else -1 for key in members]
        firsts = level.pool(torch.arange(1, len(members) + 1, device=device), "first")
        assert firsts.tolist() == [members.index(key) + 1 for key in cells] + [0] * len(padding)
        members = [(cloud, tuple(axis >> 1 for axis in cell)) for cloud, cell in cells] + padding


# Past 2^18 points, a GPU scans its counts in several rounds.
@pytest.mark.parametrize("first", [40_000, pytest.param(300_000, marks=pytest.mark.cuda)])
def test_many_points_agree_with_the_reference(device, first):
    points = torch.randn(first + 30_000, 3, device=device)
    offsets = offsets_of([first, 0, 30_000], device)
    points[::1000] = math.nan
    coords, index, starts, order, summary = reference.voxelize(points, [0.1] * 3, offsets, 4)
    voxels = voxelize(points, 0.1, offsets=offsets, levels=4)
    assert voxels._order.equal(order)
    for number, level in enumerate(levels_of(voxels)):
        assert level.offsets.equal(summary[4 * number : 4 * number + 4])
        assert level.coords.equal(coords[number, : level.offsets[-1]])
        assert level._starts.equal(starts[number, : level.offsets[-1] + 1])
        assert level.index.equal(index[number, : len(level.index)])


@pytest.mark.parametrize("capacity", [None, 90])
@pytest.mark.parametrize("level", [0, 1])
def test_pooling(device, capacity, level):
    points = torch.rand(200, 3, device=device) * 4 - 2
    points[7] = math.nan
    voxels = list(levels_of(voxelize(points, 1, capacity=capacity, levels=2)))[level]
    index, count = voxels.index, voxels.offsets[-1]
    values = torch.randn(len(index), 2, 3, device=device)
    labels = torch.randint(-2, 3, index.shape, device=device)

    def vote(group):
        votes = Counter(group.tolist())
        return group.new_tensor(max(votes, key=lambda label: (label >= 0, votes[label], -label)))

    folds = {
        "mean": lambda group: group.mean(0),
        "sum": lambda group: group.sum(0),
        "max": lambda group: group.amax(0),
        "min": lambda group: group.amin(0),
        "first": lambda group: group[0],
        "vote": vote,
    }
    for reduce, fold in folds.items():
        given = labels if reduce == "vote" else values
        pooled = voxels.pool(given, reduce)
        expected = torch.stack([fold(given[index == voxel]) for voxel in range(count)])
        torch.testing.assert_close(pooled[:count], expected)
        assert not pooled[count:].any()
        spread = voxels.unpool(pooled)
        assert spread[index >= 0].equal(pooled[index[index >= 0]])
        assert not spread[index < 0].any()


@pytest.mark.parametrize("reduce", ["mean", "max", "first"])
def test_pooling_has_gradients(device, reduce):
    voxels = voxelize(torch.rand(12, 2, device=device), 0.5)
    values = torch.randn(12, 2, dtype=torch.float64, device=device, requires_grad=True)
    assert_twice_differentiable(lambda x: voxels.unpool(voxels.pool(x, reduce)), values)


@pytest.mark.parametrize(
    "ends", [(-LIMIT, LIMIT - 1), (-32768, 32767), (-32769, 32767), (-32768, 32768)], ids=str
)
def test_the_ends_of_the_range_stay_apart(device, ends):
    corners = list(itertools.product(ends, repeat=3))
    voxels = voxelize(torch.tensor(corners, device=device).float(), 1)
    assert voxels.coords.tolist() == [list(corner) for corner in corners]


@pytest.mark.parametrize("far", [LIMIT, -LIMIT - 1, 3e38])
def test_a_cell_out_of_range_is_refused(device, far):
    with pytest.raises(ValueError, match=r"point 1 is at .* cells must lie in \[-2\^20, 2\^20\)"):
        voxelize(torch.tensor([[0.0, 0], [0, far]], device=device), 1)


def pooled_twice(points, values, offsets, capacity=64):
    voxels = voxelize(points, 2.0, offsets=offsets, capacity=capacity, levels=2)
    return voxels.coarser.pool(voxels.pool(values), "max")


def pooling_inputs(device):
    values = torch.randn(50, 4, device=device, requires_grad=True)
    return torch.randn(50, 3, device=device), values, offsets_of([20, 30], device)


@pytest.mark.slow
def test_a_capacity_compiles(device):
    assert_compiles(pooled_twice, *pooling_inputs(device))


@pytest.mark.cuda
def test_a_capacity_needs_no_wait():
    assert_graph_replays(pooled_twice, *pooling_inputs("cuda"))


@given(
    counts=cloud_sizes,
    kernel=st.lists(sizes([1, 2, 3, 5]), min_size=1, max_size=3),
    dilation=sizes([1, 2]),
    origin=sizes([0, LIMIT, 2**31 - 4, 4 - 2**31]),
    index_type=index_types,
    layout=layouts,
)
def test_neighbors_are_the_lowest_rows_in_the_window(
    device, counts, kernel, dilation, origin, index_type, layout
):
    offsets = offsets_of(counts)
    coords = torch.randint(-4, 4, (sum(counts), len(kernel))) + origin
    keys = list(zip(clouds_of(offsets), map(tuple, coords.tolist()), strict=True))
    lowest = {key: row for row, key in reversed(list(enumerate(keys)))}
    shifts = [[(tap - size // 2) * dilation for tap in range(size)] for size in kernel]
    expected = [
        [
            lowest.get((cloud, cell), -1)
            for cell in itertools.product(
                *([at + shift for shift in axis] for at, axis in zip(own, shifts, strict=True))
            )
        ]
        for cloud, own in keys
    ]
    table = voxel_neighbors(
        laid_out(coords.to(device, index_type), layout),
        kernel,
        offsets=offsets.to(device, index_type),
        dilation=dilation,
    )
    assert table.index.dtype == torch.int64
    assert table.index.tolist() == expected


def test_the_ends_of_int32_are_no_neighbors(device):
    coords = torch.tensor([[2**31 - 1], [-(2**31)]], device=device)
    assert voxel_neighbors(coords).index.tolist() == [[-1, 0, -1], [-1, 1, -1]]


@pytest.mark.parametrize("inverse", [False, True])
def test_strided_windows_agree_with_the_reference(device, inverse):
    query, coords = torch.randint(-5, 5, (2, 3000, 4), dtype=torch.int32, device=device)
    offsets = offsets_of([1000, 1900], device), offsets_of([2000, 950], device)
    arguments = query, coords, *offsets, [1, 3, 2, 3, 1, 2, 3, 1, 0, 1, 0, 2, 1, 1, 2, 2], inverse
    found = _search(*arguments)
    assert found.ge(0).sum() > 500
    assert found.equal(reference.voxel_neighbors(*arguments))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: voxelize(torch.ones(2, 4), 1), "1 to 3 coordinates, got 4"),
        (lambda: voxelize(torch.ones(2, 3), 0), "size must be above 0"),
        (lambda: voxelize(torch.ones(2, 3), [1, 1]), "one number or 3 of them"),
        (lambda: voxelize(torch.eye(3), 1, capacity=2), "more voxels than capacity"),
        (lambda: voxelize(torch.eye(3), 1, levels=22), "levels must be at most 21"),
        (lambda: voxelize(torch.eye(3), 1, offsets=torch.tensor([0, 2])), "rise from 0 to 3"),
        (lambda: voxelize(torch.eye(3), 1).pool(torch.ones(2)), r"must have shape \(3,\)"),
        (lambda: voxel_neighbors(torch.tensor([[2**31]])), "range of int32"),
        (lambda: voxel_neighbors(torch.tensor([[1]]), [3, 3]), "one integer or 1 of them"),
        (lambda: voxel_neighbors(torch.tensor([[1]]), offsets=torch.tensor([1, 1])), "rise from 0"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
