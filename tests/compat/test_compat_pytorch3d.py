import itertools
import math
from types import SimpleNamespace

import pytest
import torch
from support.peers import (
    assert_one_graph_for_any_size,
    assert_same_with_gradients,
    farthest,
    inside,
    lattice,
    nearest,
    padded,
)

from layerzoo.compat.pytorch3d import _manhattan, loss, ops

SIZES1, SIZES2 = [12, 5, 0, 3], [20, 2, 4, 0]


def clouds(sizes, ragged, device, dimensions=3, make=lattice):
    """Points, their lengths argument and their sizes. Padding holds NaN: it must not be read."""
    points = make(len(sizes), max(sizes), dimensions, device=device)
    if not ragged:
        return points.requires_grad_(), None, [max(sizes)] * len(sizes)
    for cloud, size in zip(points, sizes, strict=True):
        cloud[size:] = math.nan
    return points.requires_grad_(), torch.tensor(sizes, device=device), sizes


def plain_search(p1, p2, sizes1, sizes2, k, find, norm=2):
    """Indices padded with -1; distances and coordinates padded with 0."""
    rows = [
        [padded(find(a[i], b[:m]) if i < n else [], k, -1) for i in range(len(a))]
        for a, b, n, m in zip(p1.cpu(), p2.cpu(), sizes1, sizes2, strict=True)
    ]
    idx = torch.tensor(rows, device=p1.device)
    is_found = (idx >= 0).unsqueeze(3)
    found = torch.stack([cloud[i] for cloud, i in zip(p2, idx, strict=True)]).where(is_found, 0)
    return idx, (found - p1.unsqueeze(2)).where(is_found, 0).abs().pow(norm).sum(3), found


@pytest.mark.parametrize(("norm", "k"), [(2, 4), (2, 23), (1, 4), (1, 23)])
@pytest.mark.parametrize("ragged", [False, True])
def test_knn_points(device, monkeypatch, ragged, norm, k):
    monkeypatch.setattr(_manhattan, "_PAIRS_AT_ONCE", 500)
    make = lattice if norm == 2 else torch.randn  # The order of Manhattan ties is not promised.
    p1, lengths1, sizes1 = clouds(SIZES1, ragged, device, make=make)
    p2, lengths2, sizes2 = clouds(SIZES2, ragged, device, make=make)
    idx, dists, found = plain_search(
        p1, p2, sizes1, sizes2, k, lambda a, b: nearest(a, b, k, norm), norm
    )
    result = ops.knn_points(p1, p2, lengths1, lengths2, norm, k, return_nn=True)
    assert result._fields == ("dists", "idx", "knn")
    torch.testing.assert_close(result.idx, idx.clamp(min=0))
    assert_same_with_gradients(result.dists, dists, p1, p2)
    for b, size in enumerate(sizes1):
        assert_same_with_gradients(result.knn[b, :size], found[b, :size], p2)
    assert ops.knn_points(p1, p2, lengths1, lengths2).knn is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_knn_gather_zeroes_the_slots_past_a_length(device, dtype):
    x = torch.arange(1, 7, device=device).view(2, 3, 1).to(dtype)
    idx = torch.tensor([[[2, 0, 1, 0]], [[0, 0, 0, 0]]], device=device)
    lengths = torch.tensor([3, 1], device=device)
    assert ops.knn_gather(x, idx).flatten().tolist() == [3, 1, 2, 0, 4, 4, 4, 0]
    assert ops.knn_gather(x, idx, lengths).flatten().tolist() == [3, 1, 2, 0, 4, 0, 0, 0]
    assert ops.knn_gather(x, idx).dtype == dtype


@pytest.mark.parametrize(("dimensions", "radius"), [(3, 1.0), (10, 2.5)])
@pytest.mark.parametrize("ragged", [False, True])
def test_ball_query(device, ragged, dimensions, radius):
    p1, lengths1, sizes1 = clouds(SIZES1, ragged, device, dimensions)
    p2, lengths2, sizes2 = clouds(SIZES2, ragged, device, dimensions)
    idx, dists, found = plain_search(p1, p2, sizes1, sizes2, 4, lambda a, b: inside(a, b, radius))
    result = ops.ball_query(p1, p2, lengths1, lengths2, 4, radius)
    torch.testing.assert_close(result.idx, idx)
    assert (idx[..., -1] >= 0).any() and (idx[0] < 0).any()
    assert_same_with_gradients(result.dists, dists, p1, p2)
    assert_same_with_gradients(result.knn, found, p2)


@pytest.mark.parametrize("form", [int, list, torch.tensor])
@pytest.mark.parametrize("ragged", [False, True])
def test_sample_farthest_points(device, ragged, form):
    points, lengths, sizes = clouds(SIZES2, ragged, device)
    counts = [6] * 4 if form is int else [6, 3, 1, 2]
    k = 6 if form is int else form(counts)
    rows = zip(points.cpu(), sizes, counts, strict=True)
    idx = torch.tensor([padded(farthest(c[:n], k), 6, -1) for c, n, k in rows], device=device)
    expected = torch.stack([cloud[i] for cloud, i in zip(points, idx, strict=True)])
    samples, found = ops.sample_farthest_points(points.half(), lengths, k)
    torch.testing.assert_close(found, idx)
    assert_same_with_gradients(samples, expected.where(idx.unsqueeze(2) >= 0, 0), points, atol=2e-3)


def test_a_random_start_follows_the_seed_and_the_lengths(device):
    points = lattice(1, 9, 3, device=device).expand(60, 9, 3)
    lengths = torch.full((60,), 5, device=device)
    draws = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        draws.append(ops.sample_farthest_points(points, lengths, 3, True)[1].tolist())
    assert draws[0] == draws[1] != draws[2]
    assert {row[0] for row in draws[0]} == set(range(5))
    assert all(row == farthest(points[0, :5].cpu(), 3, row[0]) for row in draws[0])


def plain_direction(a, b, normals_a, normals_b, norm, abs_cosine):
    """The distances and the normals' terms of one cloud's points."""
    if len(b) == 0:
        return a.sum(1) * 0, normals_a.sum(1) * 0 + 1
    distance, closest = (a[:, None] - b[None]).abs().pow(norm).sum(2).min(1)
    near = normals_b[closest]
    cosine = (normals_a * near).sum(1) / (normals_a.norm(dim=1) * near.norm(dim=1))
    return distance, 1 - (cosine.abs() if abs_cosine else cosine)


def plain_reduction(terms, widths, weights, batch, point):
    """`terms[direction][cloud]` holds a value for each point."""
    if point is None:
        tables = tuple(
            torch.stack([torch.cat([v, v.new_zeros(width - len(v))]) for v in values])
            * weights[:, None]
            for values, width in zip(terms, widths, strict=False)
        )
        return tables if len(tables) == 2 else tables[0]
    per_cloud = []
    for directions in zip(*terms, strict=True):
        if point == "max":
            per_cloud.append(torch.cat([*directions, weights.new_zeros(1)]).max())
        else:
            per_cloud.append(
                sum(v.sum() / (max(len(v), 1) if point == "mean" else 1) for v in directions)
            )
    values = torch.stack(per_cloud) * weights
    return values if batch is None else values.sum() / (weights.sum() if batch == "mean" else 1)


@pytest.mark.parametrize(
    ("batch", "point"),
    [
        ("mean", "mean"),
        ("sum", "mean"),
        (None, "mean"),
        ("mean", "sum"),
        ("sum", "max"),
        (None, None),
    ],
)
@pytest.mark.parametrize("ragged", [False, True])
def test_chamfer_distance(device, ragged, batch, point):
    x, x_lengths, x_sizes = clouds(SIZES1, ragged, device, make=torch.randn)
    y, y_lengths, y_sizes = clouds(SIZES2, ragged, device, make=torch.randn)
    nx, ny = (clouds(sizes, ragged, device, make=torch.randn)[0] for sizes in (SIZES1, SIZES2))
    first = [(x[b, :n], nx[b, :n]) for b, n in enumerate(x_sizes)]
    second = [(y[b, :n], ny[b, :n]) for b, n in enumerate(y_sizes)]
    variants = [(2, False, False), (2, False, True), (2, True, True), (1, False, True)]
    for (norm, single, has_normals), weighted in itertools.product(variants, (False, True)):
        has_normals = has_normals and point != "max"
        weights = torch.tensor([0.5, 2, 1, 0] if weighted else [1.0] * 4, device=device)
        sides = [(first, second)] if single else [(first, second), (second, first)]
        terms = [
            [
                plain_direction(a, b, na, nb, norm, weighted)
                for (a, na), (b, nb) in zip(*side, strict=True)
            ]
            for side in sides
        ]
        normals = (nx, ny) if has_normals else (None, None)
        options = (weights if weighted else None, batch, point, norm, single, weighted)
        results = loss.chamfer_distance(x, y, x_lengths, y_lengths, *normals, *options)
        assert (results[1] is not None) == has_normals
        for part, actual in enumerate(results[: 1 + has_normals]):
            own = [[pair[part] for pair in direction] for direction in terms]
            expected = plain_reduction(own, (12, 20), weights, batch, point)
            if isinstance(expected, tuple):
                actual, expected = torch.cat(actual, 1), torch.cat(expected, 1)
            assert_same_with_gradients(actual, expected, x, y, nx, ny)


def test_chamfer_distance_takes_pointclouds_and_zero_weights(device):
    x, lengths, _ = clouds(SIZES1, True, device)
    y = lattice(4, 6, 3, device=device)
    boxed = SimpleNamespace(
        points_padded=lambda: x, num_points_per_cloud=lambda: lengths, normals_padded=lambda: None
    )
    assert loss.chamfer_distance(boxed, y) == loss.chamfer_distance(x, y, lengths)
    assert loss.chamfer_distance(boxed, y, weights=torch.zeros(4, device=device))[0] == 0


@pytest.mark.parametrize("options", [{}, {"point_reduction": "sum"}, {"norm": 1}])
def test_a_nan_point_shows_in_the_loss(device, options):
    x, y = torch.randn(2, 1, 5, 3, device=device)
    x[0, 1, 0] = math.nan
    lengths = torch.tensor([4], device=device)
    assert not loss.chamfer_distance(x, y, lengths, lengths, **options)[0].isfinite()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"norm": 3}, "norm must be 1 or 2"),
        ({"batch_reduction": "max"}, "batch_reduction must be one of"),
        ({"point_reduction": None}, "needs batch_reduction=None"),
        ({"weights": torch.tensor([1.0, -1])}, "can't be negative"),
        ({"weights": torch.ones(3)}, r"weights must have shape \(2,\)"),
        ({"x_normals": torch.ones(2, 4, 3)}, "x_normals must have shape"),
    ],
)
def test_chamfer_distance_checks_its_options(options, message):
    with pytest.raises(ValueError, match=message):
        loss.chamfer_distance(torch.ones(2, 5, 3), torch.ones(2, 5, 3), **options)


def everything(x, y, lengths):
    samples, idx = ops.sample_farthest_points(x, lengths, [4, 2])
    weights = lengths / 10
    return (
        samples,
        idx,
        *ops.knn_points(x, y, lengths, K=3, return_nn=True),
        ops.knn_points(x, y, norm=1).dists,
        *ops.ball_query(samples, x, None, lengths, K=5, radius=1.0),
        loss.chamfer_distance(x, y)[0],
        *loss.chamfer_distance(x, y, lengths, None, x, y, weights),
    )


def inputs(size, device):
    x, y = (torch.randn(2, n, 3, device=device, requires_grad=True) for n in (size, size + 5))
    return x, y, torch.tensor([size, 9], device=device)


@pytest.mark.slow
def test_everything_compiles(device):
    assert_one_graph_for_any_size(everything, lambda size: inputs(size, device))


def test_autocast_changes_nothing(device):
    arguments = inputs(20, device)
    with torch.autocast(device.type, torch.bfloat16):
        results = everything(*arguments)
    torch.testing.assert_close(results, everything(*arguments))


@pytest.mark.parametrize("k", [0, 1, 5, 40])
def test_manhattan_ties_go_to_the_lowest_index(device, k):
    p1, p2 = (torch.randint(3, (2, n, 2), device=device).float() for n in (7, 40))
    expected = (p1[:, :, None] - p2[:, None]).abs().sum(3).sort(dim=2, stable=True).indices
    assert torch.equal(ops.knn_points(p1, p2, norm=1, K=k).idx, expected[:, :, :k])


@pytest.mark.parametrize("point_reduction", ["mean", "sum", "max"])
def test_clouds_without_points_give_zero(device, point_reduction):
    x = torch.rand(2, 5, 3, device=device)
    assert loss.chamfer_distance(x, x[:, :0], point_reduction=point_reduction, norm=1)[0] == 0


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: ops.knn_points(x, x, torch.tensor([6, 1]), norm=1), ValueError, "lengths1"),
        (lambda x: ops.knn_gather(x.long(), torch.full((2, 1, 1), -2)), IndexError, "got -2"),
        (lambda x: ops.knn_gather(x.numpy(), x.long()), TypeError, "x must be a tensor"),
        (lambda x: ops.sample_farthest_points(x, K=[2, -1]), ValueError, "each of K"),
        (lambda x: ops.sample_farthest_points(x, K=torch.ones(2)), TypeError, "each of K"),
        (lambda x: loss.chamfer_distance(x, x, weights=[1, 2]), TypeError, "weights must be"),
        (lambda x: loss.chamfer_distance(x, x, torch.tensor([1]), norm=1), ValueError, "x_lengths"),
        (lambda x: loss.chamfer_distance(x, x, None, None, x, x[..., :2]), ValueError, "y_normals"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.rand(2, 5, 3))
