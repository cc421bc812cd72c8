"""earth_movers_distance against scipy's exact assignment."""

import math

import pytest
import torch
from hydra.utils import instantiate
from omegaconf import OmegaConf
from scipy.optimize import linear_sum_assignment
from support.guide import ROOT
from support.ops import assert_compiles, assert_graph_replays, assert_repeats, laid_out
from torch.testing import assert_close

from layerzoo.compat.emd import emdModule
from layerzoo.nn import EarthMoversLoss
from layerzoo.ops import earth_movers_distance
from layerzoo.reference import matching as reference

pytestmark = pytest.mark.filterwarnings("error:earth_movers_distance")


def exact_match(x, y):
    costs = (x.detach().cpu().double()[:, :, None] - y.detach().cpu().double()[:, None]).norm(dim=3)
    return torch.stack([torch.from_numpy(linear_sum_assignment(cost)[1]) for cost in costs])


def cost_of(x, y, match):
    return (
        (x.cpu().double() - y.cpu().double().take_along_dim(match.cpu()[..., None], 1))
        .norm(dim=2)
        .mean(dim=1)
    )


def awkward_pairs(n, dimensions=3):
    x, y = torch.rand(2, n, dimensions)
    shuffled = x[torch.randperm(n)]
    far = 50.0 * (torch.arange(n)[:, None] < n // 2)
    pairs = [
        (x, y),
        (x, y.square() + 3),
        (x, shuffled + 1e-3 * torch.randn_like(x)),
        (1e-3 * x, y),  # an untrained decoder
        (x, y[:1].expand_as(y)),
        ((3 * x).floor(), (3 * y).floor()),  # ties everywhere
        (x + far, y + far.roll(1) * (torch.arange(n)[:, None] > 1)),  # one must cross the gap
        (1e-6 * x, 1e-6 * y),
        (x + 1e4, y + 1e4),
    ]
    return [torch.stack(clouds) for clouds in zip(*pairs, strict=True)]


def assert_proven(solve, x, y, tolerance):
    match, error = (result.cpu() for result in solve(x, y, tolerance, False))
    assert torch.equal(match.sort().values, torch.arange(x.shape[1]).expand_as(match))
    assert (error <= tolerance).all()
    assert (cost_of(x, y, match) <= (1 + error.double()) * cost_of(x, y, exact_match(x, y))).all()


@pytest.mark.parametrize(
    ("n", "dimensions", "dtype", "tolerance"),
    [
        (1, 3, torch.float32, 0.01),
        (2, 3, torch.float32, 0.01),
        (33, 1, torch.float32, 0.01),
        (70, 2, torch.float64, 1e-8),
        (70, 4, torch.float32, 0.2),
        (50, 9, torch.float64, 0.001),
        (300, 3, torch.float32, 0.01),
    ],
)
def test_the_proven_error_holds(device, n, dimensions, dtype, tolerance):
    x, y = (clouds.to(device, dtype) for clouds in awkward_pairs(n, dimensions))
    assert_proven(torch.ops.layerzoo.match_points, x, y, tolerance)


def test_the_reference_proves_it_too():
    assert_proven(reference.match_points, *awkward_pairs(20), 0.01)


@pytest.mark.cuda
@pytest.mark.parametrize("n", [1100, 4200, 6000])
def test_large_clouds_agree_with_the_cpu(n):
    x, y = torch.rand(2, 1, n, 3)
    on_gpu = earth_movers_distance(x.cuda(), y.cuda())
    assert_close(on_gpu.cpu(), earth_movers_distance(x, y), rtol=0.01, atol=0)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_value_and_gradients_are_those_of_the_best_matching(device, reduction):
    x, y = (torch.rand(3, 40, 3, dtype=torch.float64, requires_grad=True) for _ in range(2))
    expected = cost_of(x, y, exact_match(x, y))
    expected = expected if reduction == "none" else getattr(expected, reduction)()
    loss = EarthMoversLoss(tolerance=1e-9, reduction=reduction)
    actual = loss(laid_out(x.to(device), "strided"), laid_out(y.to(device), "misaligned")).cpu()
    upstream = torch.rand_like(expected)
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(value, (x, y), upstream) for value in (actual, expected)))


def test_equal_clouds_in_any_order_give_zero(device):
    x = torch.rand(2, 100, 3, device=device).repeat(1, 2, 1).requires_grad_()
    distance = earth_movers_distance(x, x.detach()[:, torch.randperm(200)])
    assert distance == 0
    assert not torch.autograd.grad(distance, x)[0].any()


@pytest.mark.parametrize("shape", [(0, 5, 3), (2, 0, 3)])
def test_nothing_to_match_gives_zero(device, shape):
    x = torch.rand(shape, device=device)
    assert earth_movers_distance(x, x) == 0
    assert earth_movers_distance(x, x, reduction="none").tolist() == [0] * shape[0]


def test_half_types_are_computed_in_float32(device):
    x, y = (1000 * torch.rand(2, 2, 30, 3, device=device)).half()
    with torch.autocast(device.type):
        assert_close(earth_movers_distance(x, y), earth_movers_distance(x.float(), y.float()))


def test_an_error_that_cannot_be_proven_is_reported(device):
    x, y = torch.rand(2, 2, 50, 3, device=device)
    with pytest.warns(RuntimeWarning, match=r"error of \S+e-0[56], not 1e-09, for 2 of 2.*float64"):
        distance = earth_movers_distance(x, y, tolerance=1e-9, reduction="none")
    assert_close(distance.cpu(), cost_of(x, y, exact_match(x, y)).float())


def test_the_kernel_reports_it_where_python_cannot(capfd):
    x, y = torch.rand(2, 1, 2, 50, 3)
    torch.func.vmap(earth_movers_distance)(x, y)
    assert not capfd.readouterr().out
    torch.func.vmap(earth_movers_distance)(x, y, tolerance=1e-9)
    assert "for pair 1, not 1e-09" in capfd.readouterr().out


@pytest.mark.parametrize("bad", [math.nan, math.inf, 1e30])
@pytest.mark.parametrize("side", [0, 1])
def test_a_non_finite_point_spoils_its_own_pair_only(device, bad, side):
    pair = torch.rand(2, 3, 40, 3, device=device)
    clean = earth_movers_distance(*pair, reduction="none")
    pair[side, 1, 7, 2] = bad
    with pytest.warns(RuntimeWarning, match="error of inf, not 0.01, for 1 of 3 pairs"):
        spoiled = earth_movers_distance(*pair, reduction="none")
    assert not spoiled[1] < 1e20
    assert torch.equal(spoiled[::2], clean[::2])


def clouds(device):
    return [torch.rand(2, 150, 3, device=device, requires_grad=True) for _ in range(2)]


def test_results_repeat(device):
    assert_repeats(earth_movers_distance, *clouds(device), runs=3)


@pytest.mark.slow
def test_compiles(device):
    assert_compiles(earth_movers_distance, *clouds(device))


@pytest.mark.cuda
def test_replays_in_a_cuda_graph():
    assert_graph_replays(earth_movers_distance, *clouds("cuda"))


def test_bad_arguments_are_named():
    x = torch.rand(2, 4, 3)
    with pytest.raises(ValueError, match="equal size, got 4 and 3 points"):
        earth_movers_distance(x, x[:, :3])
    with pytest.raises(ValueError, match="tolerance must be above 0"):
        earth_movers_distance(x, x, tolerance=0)
    with pytest.raises(ValueError, match="tolerance must be finite"):
        EarthMoversLoss(tolerance=math.nan)


def test_the_adapter_gives_squared_distances_and_one_gradient(device):
    x, y = clouds(device)
    squared, assignment = emdModule()(x, y, 0.005, 50)
    assert assignment.dtype == torch.int32
    offset = x - y.take_along_dim(assignment.long()[..., None], 1)
    assert_close(squared, offset.square().sum(dim=2))
    assert_close(squared.sqrt().mean(), earth_movers_distance(x, y))
    squared.sum().backward()
    assert_close(x.grad, 2 * offset)
    assert y.grad is None


def test_the_config_builds_the_module():
    config = OmegaConf.load(ROOT / "configs/loss/emd.yaml")
    assert config.pop("tasks") == ["reconstruction"]
    assert repr(instantiate(config)) == repr(EarthMoversLoss())
