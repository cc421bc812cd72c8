from math import inf, nan

import pytest
import torch
from hypothesis import given, settings, strategies
from support.ops import assert_compiles, assert_graph_replays, assert_twice_differentiable
from support.search import (
    UNFRIENDLY,
    assert_identical,
    assert_methods_match_reference,
    moved,
    on_axis,
    searches,
    slot_counts,
    unfriendly_clouds,
)

from layerzoo.ops import ball_query, knn


@settings(max_examples=80)
@given(
    search=searches(),
    radius=strategies.sampled_from([0.5, 0.2, 1.0, 2.5, inf, 0.0]),
    k=slot_counts,
    by_index=strategies.sampled_from([True, False]),
)
def test_every_method_matches_the_reference(device, search, radius, k, by_index):
    query, points, *lengths = moved(device, *search)
    assert_methods_match_reference("ball_query", query, points, radius, k, by_index, *lengths)


@pytest.mark.parametrize("kind", UNFRIENDLY)
def test_unfriendly_clouds(device, kind):
    query, points = unfriendly_clouds(kind, 40_000, device)
    for radius, k in [(0.04, 32), (0.15, 40), (1e9, 32)]:
        arguments = (query[:, ::2000], points, radius, k, True, None, None)
        assert_methods_match_reference("ball_query", *arguments)


@pytest.mark.parametrize(
    ("select", "k", "expected"),
    [("first", 2, [0, 1]), ("nearest", 2, [2, 3]), ("first", 5, [0, 1, 2, 3, -1])],
)
def test_overfull_ball(device, select, k, expected):
    values = [0.75, 0.5, 0.125, 0.25, 1]
    index, distance = ball_query(on_axis([0], device), on_axis(values, device), 1, k, select=select)
    assert index.flatten().tolist() == expected
    assert distance.flatten().tolist() == [values[i] ** 2 if i >= 0 else inf for i in expected]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_point_at_the_radius_is_outside(device, dtype):
    points = on_axis([0.1, 0.2, 0.3, 0.7], device, dtype)
    for inside, radius in enumerate([0.1, 0.2, 0.3, 0.7]):
        index, _ = ball_query(torch.zeros_like(points), points, radius, 4)
        assert (index[0, 0] >= 0).sum() == inside


def test_the_nearest_in_an_endless_ball_are_those_of_knn(device):
    points = torch.randn(2, 100, 3, device=device).bfloat16()
    assert_identical(ball_query(points, points, inf, 7, select="nearest"), knn(points, points, 7))


def test_second_derivatives(device):
    def distances(points):
        index, distance = ball_query(points, points, 2.0, 3)
        return torch.where(index >= 0, distance, 0)

    points = torch.randn(1, 6, 3, dtype=torch.float64, device=device, requires_grad=True)
    assert_twice_differentiable(distances, points)


def test_opcheck(device):
    points = torch.randn(2, 7, 3, device=device)
    torch.library.opcheck(torch.ops.layerzoo.ball_query, (points, points, 1.0, 3, True, None, None))


def test_compiles(device):
    points = torch.rand(2, 20, 3, device=device, requires_grad=True)
    assert_compiles(lambda points: ball_query(points[:, ::2], points, 1.5, 4), points)


@pytest.mark.cuda
@pytest.mark.parametrize("count", [1000, 20_000])
def test_cuda_graph(count):
    query, points = (torch.randn(2, n, 3, device="cuda") for n in (30, count))
    assert_graph_replays(lambda *clouds: ball_query(*clouds, 0.3, 8), query, points)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"radius": -1}, ValueError, "radius must be at least 0, got -1"),
        ({"radius": nan}, ValueError, "radius must be at least 0, got nan"),
        ({"radius": "1"}, TypeError, "radius must be a number, got str"),
        ({"select": "random"}, ValueError, "select must be one of 'first', 'nearest'"),
        ({"lengths": torch.tensor([5])}, ValueError, "lengths must be between 0 and 4"),
        (dict.fromkeys(["query", "points"], torch.zeros(1, 4, 9)), ValueError, "at most 8"),
    ],
)
def test_bad_arguments(changes, error, message):
    points = torch.zeros(1, 4, 3)
    with pytest.raises(error, match=message):
        ball_query(**{"query": points, "points": points, "radius": 1.0, "k": 1, **changes})
