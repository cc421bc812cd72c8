from math import inf, nan

import pytest
import torch
from hypothesis import given, settings, strategies
from support.ops import (
    FLOAT_TYPES,
    assert_compiles,
    assert_device_assertion,
    assert_graph_replays,
    assert_repeats,
    assert_rounded,
    assert_twice_differentiable,
    exact,
    laid_out,
)
from support.search import (
    METHODS,
    UNFRIENDLY,
    assert_identical,
    assert_methods_match_reference,
    moved,
    on_axis,
    searches,
    slot_counts,
    unfriendly_clouds,
)

from layerzoo.ops import knn
from layerzoo.reference import knn as reference


@settings(max_examples=80)
@given(search=searches(), k=slot_counts, exclude_self=strategies.booleans())
def test_every_method_matches_the_reference(device, search, k, exclude_self):
    query, points, *lengths = moved(device, *search)
    assert_methods_match_reference("knn", query, points, k, *lengths, exclude_self)


@pytest.mark.parametrize("kind", UNFRIENDLY)
def test_unfriendly_clouds(device, kind):
    query, points = unfriendly_clouds(kind, 40_000, device)
    for k in (1, 16):
        assert_methods_match_reference("knn", query[:, ::2000], points, k, None, None, False)
    query, points = unfriendly_clouds(kind, 3000, device)
    assert_identical(
        *(torch.ops.layerzoo.knn(query, points, 16, None, None, True, name) for name in METHODS)
    )


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("layout", ["misaligned", "strided"])
def test_values_and_gradients_match_float64(device, dtype, layout):
    query, points = (
        laid_out(torch.randn(2, count, 3).to(device, dtype), layout).requires_grad_()
        for count in (11, 150)
    )
    index, distance = knn(query, points, 5)
    assert index.dtype == torch.int64
    assert distance.dtype == torch.promote_types(dtype, torch.float32)

    exact_query, exact_points = exact(query), exact(points)
    pairs = (exact_query[:, :, None] - exact_points[:, None]).square().sum(3)
    expected, expected_index = pairs.sort(stable=True)
    assert torch.equal(index.cpu(), expected_index[:, :, :5])
    assert_rounded(distance, expected[:, :, :5])

    upstream = torch.randn_like(distance)
    distance.backward(upstream)
    expected[:, :, :5].backward(upstream.cpu().double())
    assert_rounded(query.grad, exact_query.grad, terms=5)
    assert_rounded(points.grad, exact_points.grad, terms=11)


@pytest.fixture
def tf32():
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision(before)


@pytest.mark.parametrize("autocast", [False, True])
def test_far_from_the_origin(device, autocast, tf32):
    points = on_axis([4096, 4096.25, 4097, 4096.5], device)
    with torch.autocast(device.type, enabled=autocast):
        index, distance = knn(points[:, :1], points, 4)
    assert index.tolist() == [[[0, 1, 3, 2]]]
    assert distance.tolist() == [[[0, 0.0625, 0.25, 1]]]


def test_k_above_the_number_of_points(device):
    index, distance = knn(on_axis([1], device), on_axis([0, 3], device), 4)
    assert index.tolist() == [[[0, 1, -1, -1]]]
    assert distance.tolist() == [[[1, 4, inf, inf]]]


def test_large_k(device):
    index, _ = knn(on_axis([0], device), on_axis(range(300), device), 257)
    assert index.flatten().tolist() == list(range(257))


def test_exclude_self_keeps_duplicates(device):
    points = torch.ones(1, 4, 3, device=device)
    index, _ = knn(points, points, 2, exclude_self=True)
    assert index.tolist() == [[[1, 2], [0, 2], [0, 1], [0, 1]]]


def test_an_empty_cloud_in_the_batch(device):
    points = on_axis([0, 1], device).expand(2, 2, 3)
    index, _ = knn(points, points, 2, lengths=torch.tensor([2, 0], device=device))
    assert index.tolist() == [[[0, 1], [1, 0]], [[-1, -1], [-1, -1]]]


def test_half_precision_does_not_overflow(device):
    query, points = (on_axis(values, device, torch.float16) for values in ([0], [400, 300]))
    index, distance = knn(query, points, 1)
    assert (index.item(), distance.item()) == (1, 90000)


def test_mixed_types_are_promoted(device):
    _, distance = knn(on_axis([0], device, torch.float16), on_axis([0.1], device, torch.float64), 1)
    assert distance.item() == 0.1 * 0.1


def test_transposed_queries(device):
    query = torch.tensor([[0.0, 1], [0, 2], [0, 2]], device=device).T
    _, distance = knn(query[None], torch.tensor([[[1.0, 2, 2]]], device=device), 1)
    assert distance.flatten().tolist() == [9, 0]


@pytest.mark.parametrize("create_graph", [False, True])
def test_points_that_are_not_finite_take_no_part(device, create_graph):
    points = on_axis([0, nan, 2, inf], device).requires_grad_()
    index, distance = knn(points, points, 3)
    assert index.tolist() == [[[0, 2, -1], [-1, -1, -1], [2, 0, -1], [-1, -1, -1]]]
    # Empty slots get a gradient of inf here.
    (grad,) = torch.autograd.grad(distance.square().sum(), points, create_graph=create_graph)
    assert torch.equal(grad, on_axis([-64, 0, 64, 0], device))


@pytest.mark.parametrize("dimensions", [3, 9])
def test_second_derivatives(device, dimensions):
    lengths = torch.tensor([4, 1], device=device)

    def distances(query, points):
        index, distance = knn(query, points, 2, lengths=lengths)
        return torch.where(index >= 0, distance, 0)

    clouds = [torch.randn(2, n, dimensions, dtype=torch.float64, device=device) for n in (2, 4)]
    assert_twice_differentiable(distances, *(cloud.requires_grad_() for cloud in clouds))


def test_gradient_matches_the_reference(device):
    query, points = torch.randn(2, 9, 3, device=device), torch.randn(2, 4, 3, device=device)
    index = torch.randint(-1, 4, (2, 9, 5), device=device)
    arguments = (torch.randn(2, 9, 5, device=device), query, points, index)
    torch.testing.assert_close(
        torch.ops.layerzoo.neighbor_distance_backward(*arguments),
        reference.neighbor_distance_backward(*arguments),
    )


def test_deterministic_gradients(device, deterministic):
    query, points = (torch.randn(2, n, 3, device=device, requires_grad=True) for n in (2000, 10))
    assert_repeats(lambda *clouds: knn(*clouds, 4).squared_distance, query, points)


def test_opcheck(device):
    query, points = (torch.randn(2, n, 3, device=device, requires_grad=True) for n in (5, 7))
    index, distance = torch.ops.layerzoo.knn(query, points, 3, None, None, False)
    lengths = torch.tensor([7, 4], device=device)
    arguments = (query.detach(), points.detach(), 3, None, lengths, True)
    torch.library.opcheck(torch.ops.layerzoo.knn, arguments)
    torch.library.opcheck(torch.ops.layerzoo.neighbor_distance, (query, points, index, distance))


def test_compiles(device):
    points = torch.randn(2, 20, 3, device=device, requires_grad=True)
    assert_compiles(lambda points: knn(points, points, 4, exclude_self=True), points)


@pytest.mark.cuda
@pytest.mark.parametrize("count", [40, 1000, 20_000])
def test_cuda_graph(count):
    query, points = (torch.randn(2, n, 3, device="cuda", requires_grad=True) for n in (30, count))
    assert_graph_replays(lambda *clouds: knn(*clouds, 4), query, points)


@pytest.mark.parametrize("name", ["lengths", "query_lengths"])
@pytest.mark.parametrize("length", [5, -1])
def test_bad_length(name, length):
    points = torch.zeros(1, 4, 3)
    with pytest.raises(ValueError, match=f"^{name} must be between 0 and 4, got {length}"):
        knn(points, points, 1, **{name: torch.tensor([length])})


@pytest.mark.cuda
def test_bad_length_on_cuda():
    code = "x = torch.zeros(1, 4, 3).cuda(); knn(x, x, 1, lengths=torch.tensor([5]).cuda())"
    assert_device_assertion(code, "lengths")


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"query": torch.zeros(3)}, ValueError, r"query must have shape \(B, M, D\)"),
        ({"query": torch.zeros(2, 4, 0)}, ValueError, "query must have at least one coordinate"),
        ({"points": torch.zeros(2, 4, 2)}, ValueError, r"points must have shape \(2, N, 3\)"),
        ({"points": torch.zeros(2, 4, 3).long()}, TypeError, "points must be a tensor of float"),
        ({"points": torch.zeros(2, 4, 3, device="meta")}, ValueError, "points must be on cpu"),
        ({"k": -1}, ValueError, "k must be at least 0"),
        ({"k": 1.5}, TypeError, "k must be an integer"),
        ({"lengths": torch.tensor([1])}, ValueError, r"lengths must have shape \(2,\)"),
        ({"query_lengths": [1, 1]}, TypeError, "query_lengths must be a tensor of int"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        knn(**{"query": torch.zeros(2, 4, 3), "points": torch.zeros(2, 4, 3), "k": 1, **changes})
