"""The conventions that chamfer_distance and sinkhorn_divergence share."""

import math

import pytest
import torch
from support.ops import (
    assert_compiles,
    assert_device_assertion,
    assert_graph_replays,
    assert_repeats,
    laid_out,
)
from support.pairs import loss_and_gradients, with_nan_padding
from torch.testing import assert_close

from layerzoo.nn import ChamferLoss, SinkhornLoss
from layerzoo.ops import chamfer_distance, sinkhorn_divergence

ROUGHLY = {"rtol": 1e-4, "atol": 1e-5}


@pytest.fixture(params=[chamfer_distance, sinkhorn_divergence], ids=["chamfer", "sinkhorn"])
def loss(request):
    return request.param


def clouds(device, n=70, m=45, batch=3):
    return [torch.rand(batch, count, 3, device=device, requires_grad=True) for count in (n, m)]


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_padding_is_never_read_and_empty_pairs_are_left_out(loss, device, reduction):
    x, y = clouds(device, 150, 40, batch=5)
    n = torch.tensor([150, 0, 1, 129, 9], device=device)
    m = torch.tensor([17, 5, 40, 1, 0], device=device, dtype=torch.int32)
    values = torch.zeros(5).double()
    x_grad, y_grad = torch.zeros(x.shape).double(), torch.zeros(y.shape).double()
    for b in (0, 2, 3):
        alone = loss_and_gradients(loss, x[None, b, : n[b]], y[None, b, : m[b]])
        values[b], x_grad[b, : n[b]], y_grad[b, : m[b]] = alone
    divisor = 3 if reduction == "mean" else 1
    expected = [values if reduction == "none" else values.sum(), x_grad, y_grad]

    x, y = with_nan_padding(x, n), with_nan_padding(y, m)
    actual = loss_and_gradients(loss, x, y, x_lengths=n, y_lengths=m, reduction=reduction)
    assert_close(actual, [result / divisor for result in expected], **ROUGHLY)


@pytest.mark.parametrize("sizes", [(0, 4, 5), (2, 0, 5), (2, 4, 0), (2, 0, 0)])
def test_nothing_to_compare_gives_zero(loss, device, sizes):
    x, y = clouds(device, *sizes[1:], batch=sizes[0])
    for result in loss_and_gradients(loss, x, y):
        assert not result.any()
    assert loss(x, y, reduction="none").tolist() == [0] * sizes[0]


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("side", [0, 1])
def test_a_non_finite_point_spoils_its_own_pair_only(loss, device, bad, side):
    pair = [cloud.detach() for cloud in clouds(device)]
    clean = loss_and_gradients(loss, *pair, reduction="none")
    pair[side][1, 7, 2] = bad
    value, *gradients = spoiled = loss_and_gradients(loss, *pair, reduction="none")
    assert value[1].isnan() if math.isnan(bad) else not value[1].isfinite()
    assert gradients[side][1, 7].isnan().all()  # so that a gradient scaler skips the step
    assert_close([result[::2] for result in spoiled], [result[::2] for result in clean], **ROUGHLY)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_are_computed_in_float32(loss, device, dtype):
    x, y = ((1000 * cloud).detach().to(dtype).requires_grad_() for cloud in clouds(device))
    with torch.autocast(device.type, dtype):
        value = loss(x, y)
    assert value.dtype == torch.float32
    assert value == loss(x.float(), y.float())
    assert torch.autograd.grad(value, x)[0].dtype == dtype
    assert loss(x, y.double()).dtype == loss(x.double(), y).dtype == torch.float64


@pytest.mark.parametrize("layout", ["misaligned", "strided"])
def test_any_strides(loss, device, layout):
    x, y = clouds(device)
    actual = loss_and_gradients(loss, laid_out(x, layout), laid_out(y, layout))
    assert_close(actual, loss_and_gradients(loss, x, y), **ROUGHLY)


def test_one_cloud_alone_may_need_a_gradient(loss, device):
    x, y = clouds(device)
    both = torch.autograd.grad(loss(x, y), (x, y))
    assert_close(torch.autograd.grad(loss(x, y.detach()), x)[0], both[0])
    assert_close(torch.autograd.grad(loss(x.detach(), y), y)[0], both[1])


def test_results_repeat_in_deterministic_mode(loss, device, deterministic):
    assert_repeats(loss, *clouds(device, 700, 3, batch=2))


def test_compiles(loss, device):
    lengths = torch.tensor([70, 0, 5], device=device)
    assert_compiles(lambda x, y, n: loss(x, y, x_lengths=n), *clouds(device), lengths)


@pytest.mark.cuda
def test_replays_in_a_cuda_graph(loss):
    lengths = torch.tensor([70, 0, 5], device="cuda")
    assert_graph_replays(lambda x, y: loss(x, y, x_lengths=lengths), *clouds("cuda"))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.rand(3)}, ValueError, r"x must have shape \(B, N, D\), got \(3,\)"),
        ({"x": torch.rand(2, 4, 0)}, ValueError, "x must have at least one coordinate"),
        ({"y": torch.rand(2, 5, 2)}, ValueError, r"y must have shape \(2, M, 3\)"),
        ({"y": torch.rand(1, 5, 3)}, ValueError, r"y must have shape \(2, M, 3\)"),
        ({"y": torch.ones(2, 5, 3).long()}, TypeError, "y must be a tensor of float"),
        ({"y": torch.rand(2, 5, 3, device="meta")}, ValueError, "y must be on cpu"),
        ({"x_lengths": torch.tensor([4])}, ValueError, r"x_lengths must have shape \(2,\)"),
        ({"x_lengths": torch.tensor([4, 5])}, ValueError, "x_lengths must be between 0 and 4"),
        ({"y_lengths": torch.tensor([-1, 5])}, ValueError, "y_lengths must be between 0 and 5"),
        ({"reduction": "max"}, ValueError, "reduction must be one of"),
    ],
)
def test_bad_arguments_are_named(loss, change, error, message):
    with pytest.raises(error, match=message):
        loss(**{"x": torch.rand(2, 4, 3), "y": torch.rand(2, 5, 3), **change})


@pytest.mark.cuda
def test_a_bad_length_is_a_device_assertion(loss):
    code = f"""
        x = torch.rand(1, 4, 3, device="cuda")
        {loss.__name__}(x, x, y_lengths=torch.tensor([5], device="cuda"))
    """
    assert_device_assertion(code, "lengths must be between")


@pytest.mark.parametrize(
    ("module", "function", "options"),
    [
        (ChamferLoss, chamfer_distance, {"metric": "euclidean", "reduction": "none"}),
        (SinkhornLoss, sinkhorn_divergence, {"blur": 0.2, "scaling": 0.7, "reduction": "sum"}),
    ],
)
def test_modules_pass_everything_on(module, function, options):
    x, y = clouds("cpu")
    lengths = {"x_lengths": torch.tensor([3, 70, 9]), "y_lengths": torch.tensor([45, 2, 8])}
    assert torch.equal(module(**options)(x, y, **lengths), function(x, y, **lengths, **options))
    with pytest.raises(ValueError, match="reduction must be one of"):
        module(reduction="max")
