import numpy as np
import pytest
import torch
from hypothesis import given
from scipy.spatial import KDTree
from support.ops import assert_graph_replays, assert_twice_differentiable, sizes
from support.pairs import loss_and_gradients, relative_error, with_nan_padding
from torch.testing import assert_close

from layerzoo.ops import chamfer_distance
from layerzoo.reference import chamfer as reference

METRICS = ["squared", "euclidean"]


def by_definition(x, y, metric):
    """(B,), differentiable by autograd, with SciPy's neighbours."""

    def mean_distance(points, others):
        nearest = KDTree(others.detach()).query(points.detach())[1]
        distance = (points - others[nearest]).norm(dim=1)
        return (distance.square() if metric == "squared" else distance).mean()

    return torch.stack(
        [mean_distance(p, q) + mean_distance(q, p) for p, q in zip(x, y, strict=True)]
    )


def assert_matches_definition(x, y, metric, device, tolerance=1e-5):
    upstream = torch.randn(len(x))
    options = {"metric": metric, "reduction": "none"}
    actual = loss_and_gradients(chamfer_distance, x.to(device), y.to(device), upstream, **options)
    expected = loss_and_gradients(by_definition, x.double(), y.double(), upstream, metric=metric)
    assert relative_error(actual[0], expected[0]) < 1e-6
    assert max(map(relative_error, actual[1:], expected[1:])) < tolerance


def test_worked_example(device):
    x = torch.zeros(1, 1, 3, device=device)
    y = torch.tensor([[[3.0, 4, 0], [0, 0, 12]]], device=device)
    value, x_grad, y_grad = loss_and_gradients(chamfer_distance, x, y)
    assert value == 109.5
    assert x_grad.tolist() == [[[-9, -12, -12]]]
    assert y_grad.tolist() == [[[9, 12, 0], [0, 0, 12]]]
    hessian = torch.autograd.functional.hessian(lambda x: chamfer_distance(x, y), x)
    assert_close(hessian.view(3, 3), 4 * torch.eye(3, device=device))
    assert chamfer_distance(x, y, metric="euclidean") == 13.5


@given(
    n=sizes([1, 7, 129, 1030]),
    m=sizes([1, 9, 128, 2100]),
    dimensions=sizes([2, 3, 3, 5, 11]),
    dtype=sizes([torch.float32, torch.float64]),
    metric=sizes(METRICS),
)
def test_matches_the_definition(device, n, m, dimensions, dtype, metric):
    x, y = (torch.randn(2, count, dimensions, dtype=dtype) for count in (n, m))
    assert_matches_definition(x, y, metric, device)


@pytest.mark.parametrize("metric", METRICS)
def test_large_clouds(device, metric):
    assert_matches_definition(torch.rand(1, 40_000, 3), torch.rand(1, 50_001, 3), metric, device)


def test_a_real_scene(device, real_data):
    x = torch.from_numpy(np.load(real_data / "bench_clouds.npz")["sweep"])
    # A few neighbours are tied within float32's rounding.
    assert_matches_definition(x, x + 0.1 * torch.randn_like(x), "squared", device, tolerance=1e-2)


@pytest.mark.parametrize("dimensions", [1, 3, 4, 9])
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("in_order", [False, True])
def test_kernels_agree_with_the_reference_on_ties(device, dimensions, metric, in_order):
    n, m = torch.tensor([1100, 0, 30, 5]), torch.tensor([77, 4, 130, 0])
    x = with_nan_padding(4096 + torch.randint(6, (4, 1100, dimensions)) / 4, n)
    y = with_nan_padding(4096 + torch.randint(6, (4, 130, dimensions)) / 4, m)
    pair, options = (x, y, n, m), (metric, "mean")
    on_device = [tensor.to(device) for tensor in pair]

    found = torch.ops.layerzoo.chamfer_distance(*on_device, *options)
    expected = reference.chamfer_distance(*pair, *options)
    assert_close(found, expected, check_device=False)

    grad = torch.tensor(100.0)
    assert_close(
        torch.ops.layerzoo.chamfer_distance_backward(
            grad.to(device), *on_device, *found[1:], *options, in_order
        ),
        reference.chamfer_distance_backward(grad, *pair, *expected[1:], *options, in_order),
        check_device=False,
        rtol=1e-5,
        atol=1e-5,
    )


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(("n", "dimensions"), [(9, 3), (9, 5), (9, 9), (40_000, 3)])
def test_a_point_too_far_away_to_square_keeps_its_gradient(device, metric, n, dimensions):
    x, y = torch.randn(1, n, dimensions), torch.randn(1, n, dimensions)
    x[0, 3, 0], y[0, 2, 0] = 5e19, 2e19  # too far from each other, and from the rest
    found = loss_and_gradients(chamfer_distance, x.to(device), y.to(device), metric=metric)
    expected = loss_and_gradients(by_definition, x.double(), y.double(), metric=metric)
    assert_close(found[0], expected[0][0], rtol=1e-6, atol=0)
    assert found[1].isfinite().all()
    assert found[2].isfinite().all()
    assert_close(found[1][0, 3], expected[1][0, 3], rtol=1e-5, atol=1e-9)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(("dtype", "far"), [(torch.float32, 2e19), (torch.float64, 1.5e154)])
def test_the_reference_finds_far_points_too(device, metric, dtype, far):
    x = torch.tensor([[[0, 0], [far, 1]]], dtype=dtype, device=device)
    pair, options = (x, torch.ones_like(x), None, None), (metric, "sum")
    loss, *nearest = reference.chamfer_distance(*pair, *options)
    assert [index.tolist() for index in nearest] == [[[0, 0]], [[0, 0]]]
    assert loss.item() == pytest.approx(far / 2 * (far if metric == "squared" else 1))
    arguments = (torch.ones_like(loss), *pair, *nearest, *options, False)
    gradients = reference.chamfer_distance_backward(*arguments)
    assert gradients[0][0, 1, 0].item() == pytest.approx(far if metric == "squared" else 0.5)
    assert_close(torch.ops.layerzoo.chamfer_distance_backward(*arguments), gradients)


@pytest.mark.cuda
@pytest.mark.parametrize("m", [300, 9_001, 40_000])
@pytest.mark.parametrize("kind", ["lattice", "clusters", "apart", "collapsed", "planar"])
def test_the_gpu_finds_the_cpus_neighbours_in_large_clouds(kind, m):
    x, y = torch.randn(6, 33_333, 3), torch.randn(6, m, 3)
    x, y = {
        "lattice": ((4 * x).round(), (4 * y).round()),
        "clusters": (x.round() * 100 + x, y**5),
        "apart": (x + 7, y),
        "collapsed": (0 * x, y),
        "planar": (x[..., :2], y[..., :2]),
    }[kind]
    x[1, ::7, 0], y[1, 40:140, 1], y[5] = torch.nan, torch.inf, torch.nan
    n_each, m_each = torch.tensor([33_333, 2000, 0, 33, 1, 50]), torch.tensor([m, 200, 5, m, 1, 50])
    pair = (with_nan_padding(x, n_each), with_nan_padding(y, m_each), n_each, m_each)
    found = torch.ops.layerzoo.chamfer_distance(*(part.cuda() for part in pair), "squared", "none")
    expected = torch.ops.layerzoo.chamfer_distance(*pair, "squared", "none")
    assert_close(found, expected, check_device=False, equal_nan=True)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_second_derivatives(device, metric, reduction):
    x, y = (torch.randn(3, n, 2, device=device).double().requires_grad_() for n in (4, 3))
    options = {"metric": metric, "reduction": reduction}
    lengths = torch.tensor([4, 0, 2], device=device)
    assert_twice_differentiable(
        lambda x, y: chamfer_distance(x, y, x_lengths=lengths, **options), x, y
    )


@pytest.mark.parametrize("metric", METRICS)
def test_derivatives_are_finite_at_distance_zero(device, metric):
    x = torch.rand(2, 20, 3, device=device, requires_grad=True)
    y = x.detach().flip(1)
    for result in loss_and_gradients(chamfer_distance, x, y, metric=metric):
        assert not result.any()
    (gradient,) = torch.autograd.grad(chamfer_distance(x, y, metric=metric), x, create_graph=True)
    assert not gradient.any()
    assert torch.autograd.grad(gradient.sum(), x)[0].isfinite().all()


@pytest.mark.cuda
def test_large_clouds_replay_in_a_cuda_graph(deterministic):
    x, y = (torch.rand(1, n, 3, device="cuda", requires_grad=True) for n in (40_000, 50_000))
    assert_graph_replays(chamfer_distance, x, y)


def test_an_unknown_metric_is_refused():
    with pytest.raises(ValueError, match="metric must be one of 'squared', 'euclidean', got 'l1'"):
        chamfer_distance(torch.rand(1, 2, 3), torch.rand(1, 2, 3), metric="l1")
