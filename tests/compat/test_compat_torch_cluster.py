import math

import pytest
import torch
from support.peers import farthest, inside, lattice, nearest

from layerzoo.compat import torch_cluster

BATCHES = {
    "none": (None, None),
    "equal": ([9, 9, 9], [4, 4, 4]),
    "ragged": ([14, 0, 2, 7, 0], [3, 2, 5, 0, 1, 2]),
}
batches = pytest.mark.parametrize(("sizes_x", "sizes_y"), BATCHES.values(), ids=BATCHES)
spaces = pytest.mark.parametrize(("dimensions", "r"), [(3, 1.25), (12, 3.0)])


def packed(sizes, dimensions, device):
    if sizes is None:
        return lattice(15, dimensions, device=device), None
    batch = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    return lattice(len(batch), dimensions, device=device).requires_grad_(), batch.to(device)


def plain_edges(x, y, batch_x, batch_y, find, most, skip_self=False):
    """[query, found] pairs of global rows."""
    x, y = x.cpu(), y.cpu()
    owners = [0] * len(x) if batch_x is None else batch_x.tolist()
    pairs = []
    for i, cloud in enumerate([0] * len(y) if batch_y is None else batch_y.tolist()):
        rows = [j for j, owner in enumerate(owners) if owner == cloud and (j != i or not skip_self)]
        pairs += [[i, rows[j]] for j in find(y[i], x[rows])[:most]]
    return pairs


def pairs_of(edges):
    assert edges.dtype == torch.int64 and edges.is_contiguous() and len(edges) == 2
    return edges.T.tolist()


def by_distance(point, cloud):
    return nearest(point, cloud, len(cloud))


def assert_nearest(actual, expected, x, y):
    """Feature space promises no order among ties, so there the distances are compared."""
    if x.shape[1] > 8:
        assert len({*map(tuple, actual)}) == len(actual)
        table = (y[:, None] - x[None]).square().sum(2).tolist()
        actual, expected = ([(i, table[i][j]) for i, j in pairs] for pairs in (actual, expected))
    assert actual == expected


@batches
@spaces
def test_knn_and_radius(device, sizes_x, sizes_y, dimensions, r):
    x, batch_x = packed(sizes_x, dimensions, device)
    y, batch_y = packed(sizes_y, dimensions, device)
    edges = torch_cluster.knn(x, y, 3, batch_x, batch_y, batch_size=8 if sizes_x else None)
    assert_nearest(pairs_of(edges), plain_edges(x, y, batch_x, batch_y, by_distance, 3), x, y)
    for skip in (False, True):
        edges = torch_cluster.radius(x, y, r, batch_x, batch_y, 3, ignore_same_index=skip)
        expected = plain_edges(x, y, batch_x, batch_y, lambda a, b: inside(a, b, r), 3, skip)
        assert pairs_of(edges) == expected != []


@batches
@spaces
@pytest.mark.parametrize("loop", [False, True])
def test_graphs(device, sizes_x, sizes_y, dimensions, r, loop):
    x, batch = packed(sizes_x, dimensions, device)
    with torch.autocast(device.type, torch.bfloat16):
        edges = torch_cluster.knn_graph(x, 3, batch, loop, flow="target_to_source")
    assert_nearest(pairs_of(edges), plain_edges(x, x, batch, batch, by_distance, 3, not loop), x, x)
    assert torch.equal(torch_cluster.knn_graph(x, 3, batch, loop), edges.flip(0))

    expected = plain_edges(x, x, batch, batch, lambda a, b: inside(a, b, r), 3, not loop)
    assert pairs_of(torch_cluster.radius_graph(x, r, batch, loop, 3).flip(0)) == expected
    assert (
        pairs_of(torch_cluster.radius_graph(x, r, batch, loop, 3, "target_to_source")) == expected
    )


def test_duplicates_get_exactly_k_edges_and_no_loop(device):
    neighbors, centres = torch_cluster.knn_graph(torch.ones(6, 3, device=device), 2)
    assert centres.bincount().tolist() == [2] * 6 and (neighbors != centres).all()


def test_cosine_distance(device):
    x, y = torch.randn(2, 20, 4, device=device) * torch.rand(2, 20, 1, device=device)
    similarity = torch.cosine_similarity(y[:, None], x[None], dim=2)
    edges = torch_cluster.knn(x, y, 3, cosine=True)
    assert torch.equal(edges[1], similarity.topk(3).indices.flatten())


def test_empty_and_one_dimensional_input(device):
    line = torch.tensor([0.0, 1, 3], device=device)
    assert pairs_of(torch_cluster.knn_graph(line, 1)) == [[1, 0], [0, 1], [1, 2]]
    assert torch_cluster.fps(line, random_start=False).tolist() == [0, 2]
    assert pairs_of(torch_cluster.knn(line, line[:0], 2)) == []
    assert pairs_of(torch_cluster.radius(line[:0], line, 1.0)) == []
    assert pairs_of(torch_cluster.radius_graph(line, 0.5)) == []
    assert torch_cluster.fps(line[:0], line[:0].long()).tolist() == []


@pytest.mark.parametrize("ratio", [None, 0.25, 1.0, torch.tensor([0.125, 1, 0.5, 0.75])])
def test_fps(device, ratio):
    sizes, starts = [14, 0, 1, 7], [0, 14, 14, 15, 22]
    x, batch = packed(sizes, 3, device)
    shares = (torch.ones(4) * (0.5 if ratio is None else ratio)).tolist()
    expected = [
        start + i
        for start, cloud, share in zip(starts, x.cpu().split(sizes), shares, strict=False)
        for i in farthest(cloud, math.ceil(share * len(cloud)))
    ]
    assert torch_cluster.fps(x, batch, ratio, random_start=False).tolist() == expected
    for ptr in (starts, torch.tensor(starts, device=device)):
        assert torch_cluster.fps(x, batch * 0, ratio, False, ptr=ptr).tolist() == expected


def test_fps_starts_where_the_seed_says(device):
    cloud = lattice(4, 3)
    x, ptr = cloud.repeat(40, 1).to(device), range(0, 161, 4)
    draws = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        draws.append((torch_cluster.fps(x, ptr=ptr) % 4).view(40, 2).tolist())
    assert draws[0] == draws[1] != draws[2]
    assert {row[0] for row in draws[0]} == {0, 1, 2, 3}
    assert all(row == farthest(cloud, 2, row[0]) for row in draws[0])


def test_half_precision_does_not_round_the_count(device):
    assert len(torch_cluster.fps(torch.randn(2049, 3, device=device).half())) == 1025


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, b: torch_cluster.knn_graph(x, 1, b.flip(0)), "must be sorted"),
        (lambda x, b: torch_cluster.fps(x, b - 1), "not negative"),
        (lambda x, b: torch_cluster.knn(x, x, 1, b), "both needed"),
        (lambda x, b: torch_cluster.knn(x, x[:3], 1, b, b), r"batch_y must have shape \(3,\)"),
        (lambda x, b: torch_cluster.knn(x, x[:, :2], 1), r"y must have shape \(M, 3\)"),
        (lambda x, b: torch_cluster.knn_graph(x, 1, b, batch_size=1), "batch_size must be at"),
        (lambda x, b: torch_cluster.radius_graph(x, 1.0, flow="up"), "flow must be one of"),
        (lambda x, b: torch_cluster.fps(x, ratio=1.5), "ratio must be above 0"),
        (lambda x, b: torch_cluster.fps(x, ptr=[0, 3]), "ptr must rise from 0 to the 4 rows"),
    ],
)
def test_mistakes_are_named(device, call, message):
    with pytest.raises(ValueError, match=message):
        call(*packed([2, 2], 3, device))


def test_a_missing_radius_does_not_become_a_search_for_the_nearest():
    x = torch.rand(5, 3)
    with pytest.raises(TypeError, match="radius must be a number"):
        torch_cluster.radius(x, x, None)
    with pytest.raises(TypeError, match="radius must be a number"):
        torch_cluster.radius_graph(x, None)
