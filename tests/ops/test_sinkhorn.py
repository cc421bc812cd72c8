import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from scipy.optimize import linear_sum_assignment
from support.ops import sizes
from support.pairs import loss_and_gradients, relative_error
from torch.testing import assert_close

from layerzoo.ops import sinkhorn_divergence
from layerzoo.reference import sinkhorn as reference


def ball_and_box(device, n=90, m=70):
    return 0.3 * torch.randn(2, n, 3, device=device), torch.rand(2, m, 3, device=device)


def assert_agree(actual, expected, value_tolerance, gradient_tolerance):
    assert_close(actual[0], expected[0], rtol=value_tolerance, atol=0)
    assert max(map(relative_error, actual[1:], expected[1:])) < gradient_tolerance


def assert_matches_reference(x, y, device, blur=0.05, scaling=0.5):
    upstream = torch.randn(len(x))
    options = {"blur": blur, "scaling": scaling, "reduction": "none"}
    actual = loss_and_gradients(
        sinkhorn_divergence, x.to(device), y.to(device), upstream, **options
    )
    value, *slopes = reference.sinkhorn_divergence(
        x.double(), y.double(), None, None, blur, scaling
    )
    expected = [value, *(upstream[:, None, None] * slope for slope in slopes)]
    assert_agree(actual, expected, *((1e-10, 1e-9) if x.dtype == torch.float64 else (1e-5, 2e-4)))


@pytest.mark.filterwarnings("ignore:scaling=0.1 leaves too few")
@settings(max_examples=20)
@given(
    n=sizes([1, 7, 129]),
    m=sizes([1, 33, 128]),
    dimensions=sizes([1, 2, 3, 3, 4, 35]),
    dtype=sizes([torch.float32, torch.float64]),
    schedule=sizes([(0.05, 0.5), (0.2, 0.8), (3.0, 0.1)]),
)
def test_matches_the_reference(device, n, m, dimensions, dtype, schedule):
    x, y = (torch.rand(2, count, dimensions, dtype=dtype) / dimensions**0.5 for count in (n, m))
    x[1] *= 3  # the pairs take different numbers of steps
    assert_matches_reference(x, y - 0.5 / dimensions**0.5, device, *schedule)


def test_clouds_that_take_several_loads(device):
    assert_matches_reference(torch.rand(1, 1035, 2), torch.rand(1, 50, 2).square(), device, 0.3)


@pytest.mark.cuda
@pytest.mark.parametrize("dimensions", [3, 4])
def test_more_pairs_than_the_gpu_holds_blocks(dimensions):
    x = torch.rand(500, 130, dimensions) * (0.1 + 3 * torch.rand(500, 1, 1))
    y = torch.rand(500, 20, dimensions)
    actual = loss_and_gradients(sinkhorn_divergence, x.cuda(), y.cuda(), reduction="none")
    assert_agree(
        actual, loss_and_gradients(sinkhorn_divergence, x, y, reduction="none"), 1e-4, 1e-3
    )


def test_equal_clouds_give_zero(device):
    point = torch.tensor([[[1.0, 2, 3]]], device=device)
    for result in loss_and_gradients(sinkhorn_divergence, point, point):
        assert not result.any()
    x = torch.rand(2, 200, 3, device=device)
    for result in loss_and_gradients(sinkhorn_divergence, x, x[:, torch.randperm(200)]):
        assert result.abs().max() < 1e-8


def test_two_points_cost_half_their_squared_distance(device):
    x, y = torch.zeros(1, 1, 3, device=device), torch.tensor([[[3.0, 4, 0]]], device=device)
    value, x_grad, y_grad = loss_and_gradients(sinkhorn_divergence, x, y)
    assert (value, x_grad.tolist(), y_grad.tolist()) == (12.5, [[[-3, -4, 0]]], [[[3, 4, 0]]])


def test_a_fine_schedule_approaches_the_best_assignment(device):
    x, y = ball_and_box("cpu", 100, 100)
    costs = torch.cdist(x, y).double().square() / 2
    exact = torch.stack([cost[linear_sum_assignment(cost)].mean() for cost in costs])
    errors = [
        relative_error(
            sinkhorn_divergence(
                x.to(device), y.to(device), blur=0.002, scaling=scaling, reduction="none"
            ).cpu(),
            exact,
        )
        for scaling in (0.5, 0.9, 0.99)
    ]
    assert errors[0] > errors[1] > errors[2]
    assert errors[2] < 5e-4


def test_the_gradient_is_that_of_the_converged_value(device):
    x, y = (cloud.double() for cloud in ball_and_box(device, 20, 15))
    options = {"blur": 0.3, "scaling": 0.999}
    _, *gradients = loss_and_gradients(sinkhorn_divergence, x, y, **options)
    dx, dy = (1e-2 * gradient.to(device) for gradient in gradients)
    ahead, behind = (sinkhorn_divergence(x + t * dx, y + t * dy, **options) for t in (1, -1))
    slope = 1e-2 * sum(gradient.square().sum() for gradient in gradients)
    assert float(ahead - behind) / 2 == pytest.approx(float(slope), rel=1e-2)


@pytest.mark.parametrize("clouds", ["generated", "real"])
def test_agrees_with_geomloss(device, clouds, request):
    geomloss = pytest.importorskip("geomloss")
    if clouds == "real":
        objects = np.load(request.getfixturevalue("real_data") / "bench_clouds.npz")["objects"]
        x, y = torch.from_numpy(objects[:8, :256].copy()).to(device).chunk(2)
    else:
        x, y = ball_and_box(device)
    expected = loss_and_gradients(geomloss.SamplesLoss(backend="tensorized"), x, y)
    assert_agree(
        loss_and_gradients(sinkhorn_divergence, x, y, reduction="none"), expected, 0.02, 0.1
    )


def test_far_from_the_origin(device):
    x, y = ((1024 * cloud).round() / 1024 for cloud in ball_and_box(device))
    far = loss_and_gradients(sinkhorn_divergence, x + 8000, y + 8000)
    assert_agree(far, loss_and_gradients(sinkhorn_divergence, x, y), 1e-6, 1e-6)


@pytest.mark.parametrize("scale", [2.0**-60, 1e-3, 1e6, 2.0**63])
def test_scales_with_the_clouds_and_the_blur(device, scale):
    x, y = ball_and_box(device)
    value, *gradients = loss_and_gradients(sinkhorn_divergence, x, y)
    scaled = loss_and_gradients(sinkhorn_divergence, scale * x, scale * y, blur=0.05 * scale)
    assert_agree(scaled, [scale**2 * value, *(scale * grad for grad in gradients)], 1e-5, 1e-3)


@pytest.mark.parametrize(("scale", "blur"), [(1e-30, 0.05), (1e18, 0.05), (1, 1e-300), (1, 1e30)])
def test_stays_finite_when_the_blur_does_not_fit_the_clouds(device, scale, blur):
    x, y = ball_and_box(device)
    for result in loss_and_gradients(sinkhorn_divergence, scale * x, scale * y, blur=blur):
        assert result.isfinite().all()


def test_a_second_derivative_is_refused(device):
    x, y = ball_and_box(device)
    x.requires_grad_()
    total = sinkhorn_divergence(x, y) + (x**3).sum()
    (gradient,) = torch.autograd.grad(total, x, create_graph=True)
    with pytest.raises(RuntimeError, match="sinkhorn_divergence can't be differentiated twice"):
        torch.autograd.grad(gradient.sum(), x)


@pytest.mark.cuda
def test_memory_is_linear():
    x, y = ball_and_box("cuda", 20_000, 20_000)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    loss_and_gradients(sinkhorn_divergence, x, y)
    assert torch.cuda.max_memory_allocated() - before < 10 * (x.nbytes + y.nbytes)


@pytest.mark.parametrize(
    "options",
    [
        {"blur": 0},
        {"blur": -1},
        {"blur": math.inf},
        {"blur": math.nan},
        {"scaling": 0},
        {"scaling": 1},
        {"scaling": 1 - 1e-12},
    ],
)
def test_a_schedule_that_cannot_end_is_refused(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        sinkhorn_divergence(*ball_and_box("cpu"), **options)


def test_a_schedule_too_short_to_converge_is_reported():
    with pytest.warns(UserWarning, match="scaling=0.05 leaves too few steps to converge"):
        sinkhorn_divergence(*ball_and_box("cpu"), scaling=0.05)
