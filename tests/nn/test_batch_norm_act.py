"""BatchNormAct against torch's own modules in float64."""

import copy

import pytest
import torch
from support.ops import FLOAT_TYPES, assert_compiles, assert_repeats, laid_out
from support.twins import unsettle
from torch import func
from torch.nn.utils import prune
from torch.testing import assert_close

from layerzoo.nn import BatchNormAct
from layerzoo.nn.batch_norm_act import normalize
from layerzoo.ops import _batch_norm_act as steps
from layerzoo.reference import batch_norm_act as reference

ACTIVATIONS = [None, "relu", torch.nn.LeakyReLU(0.2), "gelu"]


def plain(layer, x, residual=None):
    y = layer.norm(x)
    return layer.activation(y if residual is None else y + residual)


def outcome(call, layer, upstream, *inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    result = call(layer, *inputs)
    gradients = torch.autograd.grad(result, [*inputs, *layer.parameters()], upstream)
    return [t.detach().cpu().double() for t in (result, *gradients, *layer.buffers())]


def compare(layer, device, dtype, rows, inputs, layout="contiguous"):
    """Without the values so near an activation's kink that rounding decides their gradient."""
    upstream, *tensors = (torch.randn(1 + inputs, rows, layer.channels) * 2 + 1).to(dtype)
    twin = copy.deepcopy(layer).double()
    before = copy.deepcopy(twin).norm(tensors[0].double()) + sum(tensors[1:])
    upstream = upstream * (before.abs() > 1e-4)
    expected = outcome(plain, twin, upstream.double(), *(t.double() for t in tensors))
    moved = [laid_out(t.to(device), layout) for t in (upstream, *tensors)]
    found = outcome(BatchNormAct.__call__, layer.to(device), *moved)
    tolerance = max(2 * torch.finfo(dtype).eps, 1e-12 if dtype == torch.float64 else 1e-5)
    for actual, wanted in zip(found, expected, strict=True):
        assert_close(actual, wanted, rtol=0, atol=tolerance * float(wanted.abs().max()))


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_values_gradients_and_statistics(device, dtype, activation):
    for channels, rows in [(6, 70), (36, 300), (264, 33), (32, 2100)]:
        for inputs, training in [(1, True), (2, True), (1, False), (2, False)]:
            layer = unsettle(BatchNormAct(channels, activation, eps=1e-3, momentum=0.3))
            layer = layer.double() if dtype == torch.float64 else layer
            compare(layer.train(training), device, dtype, rows, inputs)


@pytest.mark.parametrize("activation", [torch.tanh, "SiLU", torch.nn.GELU("tanh"), torch.nn.PReLU])
def test_any_other_activation_follows_the_kernel(activation):
    compare(unsettle(BatchNormAct(8, activation)), "cpu", torch.float32, 20, 2)


@pytest.mark.cuda
@pytest.mark.parametrize("channels", [32, 252])
def test_more_rows_than_threads(channels):
    compare(unsettle(BatchNormAct(channels)), "cuda", torch.float16, 70_001, 2)
    x = torch.randn(70_001, channels, device="cuda", requires_grad=True)
    assert_repeats(BatchNormAct(channels).cuda(), x, runs=3)


@pytest.mark.parametrize("layout", ["misaligned", "strided"])
@pytest.mark.parametrize(
    "options", [{"affine": False}, {"track_running_stats": False}, {"momentum": None}], ids=str
)
def test_every_setting_of_the_norm(device, options, layout):
    layer = BatchNormAct(8)
    layer.norm = torch.nn.BatchNorm1d(8, **options)
    for training in (True, True, False):
        compare(layer.cpu().train(training), device, torch.float32, 20, 2, layout)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_the_reference_agrees(activation, monkeypatch):

    monkeypatch.setattr(steps, "train", reference.train)
    compare(unsettle(BatchNormAct(5, activation)), "cpu", torch.float32, 20, 2)


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("rows", [0, 1])
def test_too_few_rows_leave_the_statistics_alone(device, rows, momentum):
    layer = unsettle(BatchNormAct(8, None, momentum=momentum)).to(device)
    before = copy.deepcopy(layer.state_dict())
    x = torch.randn(rows, 8, device=device, requires_grad=True)
    result = layer(x)
    result.sum().backward()
    assert_close(result, layer.norm.bias.expand(rows, 8), rtol=0, atol=1e-3)
    assert_close(layer.norm.bias.grad, x.new_full((8,), rows))
    assert_close(x.grad, torch.zeros_like(x), rtol=0, atol=1e-3)
    assert_close(layer.state_dict(), before)


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_rows_that_are_not_counted_change_no_other(device, activation, hooked):
    layer = unsettle(BatchNormAct(8, activation)).to(device, torch.float64)
    x, upstream = torch.randn(2, 40, 8, device=device, dtype=torch.float64)
    counted = torch.arange(40, device=device) % 3 > 0
    expected = outcome(plain, copy.deepcopy(layer), upstream[counted], x[counted])
    if hooked:
        layer.norm.register_forward_hook(lambda *_: None)
    x[~counted] = 1e30 if hooked else torch.nan

    def call(layer, x):
        return normalize(x, layer.norm, layer.activation, None, counted)[counted]

    found = outcome(call, layer, upstream[counted], x)
    assert not found[1][~counted.cpu()].any()
    found[1] = found[1][counted.cpu()]
    assert_close(found, expected)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_second_derivatives_and_transforms(device, activation, training):
    layer = unsettle(BatchNormAct(3, activation)).to(device, torch.float64).train(training)
    inputs = torch.randn(2, 5, 3, device=device, dtype=torch.float64)

    def penalty(call):
        x = inputs.clone().requires_grad_()
        (slope,) = torch.autograd.grad(call(layer, *x).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, *layer.parameters()])

    assert_close(penalty(BatchNormAct.__call__), penalty(plain))
    if training:
        func.replace_all_batch_norm_modules_(layer)
    expected = torch.autograd.functional.hessian(lambda x: plain(layer, *x).sin().sum(), inputs)
    assert_close(func.hessian(lambda x: layer(*x).sin().sum())(inputs), expected)
    assert_close(func.vmap(layer)(inputs), torch.stack([plain(layer, x) for x in inputs]))


def test_hooks_and_pruning_on_the_children_take_effect():
    layer, x, seen = unsettle(BatchNormAct(4)), torch.randn(9, 4), []
    layer.activation.register_forward_hook(lambda *_: seen.append("activation"))
    layer(x)
    assert seen == ["activation"]
    prune.custom_from_mask(layer.norm, "weight", torch.tensor([1, 0, 1, 1]))
    layer.norm.weight_orig.data.mul_(2)
    assert_close(layer(x), plain(layer, x))


def test_only_the_features_and_the_result_are_kept():
    x, residual = torch.randn(50, 8, requires_grad=True), torch.randn(50, 8, requires_grad=True)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        result = BatchNormAct(8)(x, residual)
    assert {t.data_ptr() for t in kept if t.shape == x.shape} == {x.data_ptr(), result.data_ptr()}


@pytest.mark.slow
def test_it_compiles(device):
    x, residual = (torch.randn(30, 8, device=device, requires_grad=True) for _ in range(2))
    layer = BatchNormAct(8).to(device)
    assert_compiles(layer, x, residual)
    assert layer.norm.num_batches_tracked == 2


def test_bad_input_is_named():
    with pytest.raises(ValueError, match=r"features must have shape \(P, 8\), got \(3, 7\)"):
        BatchNormAct(8)(torch.randn(3, 7))
    with pytest.raises(ValueError, match=r"residual must have shape \(3, 8\)"):
        BatchNormAct(8)(torch.randn(3, 8), torch.randn(8))
    with pytest.raises(ValueError, match="activation must name"):
        BatchNormAct(8, "rulu")


@pytest.mark.parametrize("momentum", [0, 0.3, None])
def test_eps_and_momentum_mean_what_they_do_in_torch(momentum):
    ours = BatchNormAct(4, None, eps=0.5, momentum=momentum)
    theirs = torch.nn.BatchNorm1d(4, 0.5, momentum)
    for x in torch.randn(2, 9, 4):
        assert_close(ours(x), theirs(x))
    assert_close(ours.norm.state_dict(), theirs.state_dict())
