"""`knn` for D > 8. On CUDA, clouds of more than 3k + 64 points go through tensor-core shortlists;
smaller ones, and queries whose shortlist overflows, are measured in full."""

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from support import ops as check

from layerzoo.ops import knn
from layerzoo.ops.feature_knn import feature_knn
from layerzoo.reference import knn as reference


def assert_true_neighbors(query, points, k, query_lengths=None, lengths=None, exclude_self=False):
    """Every slot holds a point at its true distance; only rounding may swap near ties."""
    arguments = (k, query_lengths, lengths, exclude_self)
    index, distance = feature_knn(query, points, *arguments)
    expected_index, expected = reference.knn(query, points, *arguments)
    tolerance = {"rtol": 2 * query.shape[2] ** 0.5 * torch.finfo(expected.dtype).eps, "atol": 0}
    torch.testing.assert_close(distance, expected, **tolerance)
    assert torch.equal(index < 0, expected_index < 0)
    if not query.is_cuda:
        assert torch.equal(index, expected_index)

    cloud, row, slot = torch.nonzero(index != expected_index, as_tuple=True)
    swapped_in, swapped_out = (
        (points[cloud, found[cloud, row, slot]].double() - query[cloud, row]).square().sum(-1)
        for found in (index, expected_index)
    )
    torch.testing.assert_close(distance[cloud, row, slot].double(), swapped_in, **tolerance)
    assert (swapped_in != swapped_out).all(), "a tie went to the higher index"
    ordered = index.sort(2).values
    assert ((ordered.diff() > 0) | (ordered[..., 1:] < 0)).all(), "a neighbour repeats"


@given(
    clouds=check.sizes([0, 1, 3]),
    queries=check.sizes([None, 0, 1, 33, 70]),
    points=check.sizes([0, 1, 31, 65, 200, 333]),
    width=check.sizes([9, 16, 33, 64, 100]),
    k=check.sizes([0, 1, 5, 20, 32, 33, 70]),
    dtype=check.float_types,
    layout=check.layouts,
    ragged=st.booleans(),
    exclude_self=st.booleans(),
)
@example(2, None, 1024, 64, 20, torch.float32, "contiguous", False, False)
@example(2, None, 333, 128, 32, torch.bfloat16, "contiguous", True, True)
@example(2, 70, 1500, 24, 257, torch.float16, "strided", True, False)
@example(2, 70, 700, 40, 40, torch.float64, "contiguous", True, True)
@example(1, 33, 400, 1030, 3, torch.float32, "misaligned", False, False)
def test_matches_reference(
    device, clouds, queries, points, width, k, dtype, layout, ragged, exclude_self
):
    def cloud(count):
        values = torch.randn(clouds, count, width, device=device).to(dtype)
        lengths = torch.randint(count + 1, (clouds,), device=device) if ragged else None
        return check.laid_out(values, layout), lengths

    searched, lengths = cloud(points)
    query, query_lengths = (searched, lengths) if queries is None else cloud(queries)
    assert_true_neighbors(query, searched, k, query_lengths, lengths, exclude_self)


def with_rows(points, rows, value):
    points[:, rows] = value
    return points


UNFRIENDLY = {
    "common offset": lambda x: x + 4096,
    "offset beyond float32": lambda x: x.double() + 1e12,
    "tiny": lambda x: x * 2.0**-50,
    "huge": lambda x: x * 2.0**50,
    "one wide axis": lambda x: x * torch.tensor([1e4] + [1] * 31, device=x.device),
    "outlier among the probes": lambda x: with_rows(x, 0, 1e6),
    "outliers beyond float16": lambda x: with_rows(x, [7, 9], 1e6),
    "distances that overflow": lambda x: with_rows(x, [0, 9], 1e30),
    "two far clusters": lambda x: with_rows(x, slice(0, 250), x[:, :250] + 1e4),
    "few values": lambda x: (x > 1).float(),
    "half duplicates": lambda x: with_rows(x, slice(250, None), x[:, :250]),
    "all equal": lambda x: torch.ones_like(x),
    "a line, in order": lambda x: torch.ones_like(x).cumsum(1),
    "NaN": lambda x: with_rows(x, slice(0, None, 3), torch.nan),
    "inf": lambda x: with_rows(x, [0, 31, 32], torch.inf),
    "mostly NaN": lambda x: with_rows(x, slice(10, None), torch.nan),
    "float16 overflow": lambda x: (x * 300).half(),
}


@pytest.mark.parametrize("kind", UNFRIENDLY)
def test_unfriendly_clouds_stay_exact(device, kind):
    points = UNFRIENDLY[kind](torch.randn(1, 500, 32, device=device))
    assert_true_neighbors(points, points, 20, exclude_self=True)


@pytest.mark.parametrize("shift", [30, 1e6])
def test_queries_far_outside_the_cloud(device, shift):
    points = torch.randn(1, 500, 16, device=device, dtype=torch.float64)
    assert_true_neighbors(points[:, :50] + shift, points, 8)


def test_one_bad_coordinate_hides_a_point(device):
    points = torch.randn(1, 300, 12, device=device)
    points[0, 5, 11], points[0, 6, 0] = torch.nan, -torch.inf
    index = knn(points, points, 10).index[0]
    assert (index[5:7] == -1).all()
    assert not ((index == 5) | (index == 6)).any()


@pytest.mark.parametrize("count", [4, 100, 400])
def test_ties_go_to_the_lowest_index(device, count):
    points = torch.ones(1, count, 16, device=device)
    index = knn(points, points, 2, exclude_self=True).index[0]
    assert index.tolist() == [[1, 2], [0, 2]] + [[0, 1]] * (count - 2)


def test_features_of_real_shapes(device, real_data):
    objects = torch.from_numpy(np.load(real_data / "bench_clouds.npz")["objects"][:2])
    network = torch.nn.Sequential(torch.nn.Linear(3, 64), torch.nn.ReLU(), torch.nn.Linear(64, 64))
    features = network(objects).detach().to(device)
    assert_true_neighbors(features, features, 20)


@pytest.mark.parametrize("name", ["lengths", "query_lengths"])
def test_bad_length_is_refused(name):
    points = torch.randn(1, 4, 16)
    with pytest.raises(ValueError, match="lengths must be between 0 and 4, got 5"):
        knn(points, points, 2, **{name: torch.tensor([5])})


def test_op_is_well_formed(device):
    points = torch.randn(2, 200, 16, device=device, dtype=torch.bfloat16)
    arguments = points[:, :9], points, 3, None, None, False
    torch.library.opcheck(torch.ops.layerzoo.feature_knn, arguments)


@pytest.mark.cuda
def test_repeats_and_replays_in_a_graph():
    points = torch.randn(4, 1000, 64, device="cuda")
    check.assert_repeats(lambda x: knn(x, x, 20), points)
    check.assert_graph_replays(lambda x: knn(x, x, 20), points)
