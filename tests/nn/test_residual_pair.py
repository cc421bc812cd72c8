import copy

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from layerzoo import nn
from layerzoo.nn import _eager, _residual_pair
from layerzoo.nn._residual_pair import residual_pair
from layerzoo.ops import voxelize


def pair_of(device, widths=(5, 6, 5), activation="relu", **options):
    options = {"bias": False} | options
    layers = torch.nn.ModuleList(
        nn.SubmanifoldConv(*sizes, norm=nn.BatchNormAct(sizes[1], activation), **options)
        for sizes in (widths[:2], widths[1:])
    )
    for parameter in layers.parameters():
        parameter.data += torch.randn_like(parameter) / 5
    return layers.to(device, torch.float64)


def input_of(device, count=150):
    grid = nn.VoxelGrid.of(voxelize(torch.randn(count, 3, device=device), 0.7))
    features = torch.randn(len(grid.coords), 5, device=device, dtype=torch.float64)
    return nn.SparseTensor(features.requires_grad_(), grid)


def one_by_one(first, second, x, residual):
    return second(first(x), residual)


def outcome(run, layers, x, is_identity=True, twice=False):
    layers = copy.deepcopy(layers)
    out = run(*layers, x, x.features if is_identity else x.features.cos()).features
    leaves = [x.features, *layers.parameters()]
    gradients = torch.autograd.grad(out.sin().sum(), leaves, create_graph=twice)
    if twice:
        gradients = torch.autograd.grad(sum(g.square().sum() for g in gradients), leaves)
    return out, gradients, list(layers.buffers())


@pytest.mark.parametrize("twice", [False, True])
@pytest.mark.parametrize("is_identity", [False, True])
@pytest.mark.parametrize("activation", ["relu", "leaky_relu"])
def test_the_node_is_its_layers(device, activation, is_identity, twice):
    arguments = pair_of(device, activation=activation), input_of(device), is_identity, twice
    found = outcome(residual_pair, *arguments)
    assert "ResidualPair" in found[0].grad_fn.name()
    torch.testing.assert_close(found, outcome(one_by_one, *arguments))


def test_under_autocast(device):
    layers, x = pair_of(device).float(), input_of(device)
    x = x.with_features(x.features.detach().half().requires_grad_())
    with torch.autocast(device.type, torch.float16):
        found, expected = (outcome(run, layers, x) for run in (residual_pair, one_by_one))
    assert "ResidualPair" in found[0].grad_fn.name()
    # One rounding less, where the shortcut's gradient is added.
    torch.testing.assert_close(found[1][0], expected[1][0], rtol=2e-3, atol=2e-3)
    torch.testing.assert_close((found[0], found[1][1:]), (expected[0], expected[1][1:]))


def test_inference(device):
    layers, x = pair_of(device), input_of(device)
    one_by_one(*layers, x, x.features)
    expected = one_by_one(*layers.eval(), x, x.features).features
    with torch.no_grad():
        torch.testing.assert_close(residual_pair(*layers, x, x.features).features, expected)


def hooked(layers):
    layers[0].register_forward_hook(lambda _, __, out: out.with_features(out.features * 2))
    return layers


def untracked(layers):
    layers[1].norm.norm.track_running_stats = False
    return layers


def half_frozen(layers):
    layers[0].eval()
    return layers


@pytest.mark.parametrize(
    "make",
    [
        lambda: hooked(pair_of("cpu")),
        lambda: pair_of("cpu").eval(),
        lambda: half_frozen(pair_of("cpu")),
        lambda: untracked(pair_of("cpu")),
        lambda: pair_of("cpu", activation="gelu"),
        lambda: pair_of("cpu", activation=None),
        lambda: pair_of("cpu", bias=True),
        lambda: pair_of("cpu", kernel_size=2),
    ],
)
def test_what_the_node_cannot_do_the_layers_do(make):
    arguments = make(), input_of("cpu")
    found = outcome(residual_pair, *arguments)
    assert "ResidualPair" not in found[0].grad_fn.name()
    torch.testing.assert_close(found, outcome(one_by_one, *arguments))


@pytest.mark.parametrize("count", [0, 1])
def test_next_to_no_voxels(device, count):
    arguments = pair_of(device), input_of(device, count)
    torch.testing.assert_close(outcome(residual_pair, *arguments), outcome(one_by_one, *arguments))


@pytest.mark.parametrize("twice", [False, True])
def test_each_norm_keeps_its_own_settings(device, twice):
    layers, x = pair_of(device), input_of(device)
    layers[1].norm = nn.BatchNormAct(5, "leaky_relu", eps=0.5, momentum=0.7).to(x.features)
    found = outcome(residual_pair, layers, x, twice=twice)
    assert "ResidualPair" in found[0].grad_fn.name()
    torch.testing.assert_close(found, outcome(one_by_one, layers, x, twice=twice))


def test_a_window_whose_pairs_the_table_does_not_keep(device):
    arguments = pair_of(device, kernel_size=5), input_of(device)
    found = outcome(residual_pair, *arguments)
    assert "ResidualPair" in found[0].grad_fn.name()
    torch.testing.assert_close(found, outcome(one_by_one, *arguments))


@pytest.mark.parametrize("widths", [(5, 8, 16), (5, 3, 7)])
def test_three_widths_with_views_and_frozen_parameters(device, widths):
    layers, x = pair_of(device, widths), input_of(device)
    layers[0].weight.requires_grad_(False)
    rows = len(x.features)
    residual = x.features.new_empty(rows, 2 * widths[2]).normal_()[:, ::2].requires_grad_()
    upstream = x.features.new_empty(rows * widths[2] + 1).normal_()[1:].view(-1, rows).T
    x = x.with_features(x.features.T.contiguous().T)
    leaves = [x.features, residual, *(p for p in layers.parameters() if p.requires_grad)]
    found, expected = (run(*layers, x, residual).features for run in (residual_pair, one_by_one))
    assert "ResidualPair" in found.grad_fn.name()
    torch.testing.assert_close(
        *([out, *torch.autograd.grad(out, leaves, upstream)] for out in (found, expected)),
        rtol=0,
        atol=0,
    )


def test_a_second_backward_pass_finds_what_the_first_did(device):
    layers, x = pair_of(device), input_of(device)
    loss = residual_pair(*layers, x, x.features).features.sin().sum()
    leaves = [x.features, *layers.parameters()]
    first, second = (torch.autograd.grad(loss, leaves, retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_the_layers_run_without_native_code_and_where_ops_are_watched(monkeypatch):
    layers, x = pair_of("cpu"), input_of("cpu")
    with FlopCounterMode(display=False):
        watched = residual_pair(*layers, x, x.features).features
    monkeypatch.setattr(_eager, "_is_built", lambda *_: False)
    for out in (watched, residual_pair(*layers, x, x.features).features):
        assert "ResidualPair" not in out.grad_fn.name()


@pytest.mark.parametrize("wrong", range(6))
def test_a_direct_call_stays_inside_its_tensors(device, wrong):
    layers, x = pair_of(device), input_of(device)
    assert _eager.is_available(x.features, "residual_pair")
    parameters, buffers, settings, _ = _residual_pair._describe(*layers, torch.float64)
    parameters[wrong] = parameters[wrong][..., 1:]
    route = x.grid._own_table(layers[0].window)._rows, None, False
    for op in (_residual_pair._forward, _residual_pair._infer):
        with pytest.raises((ValueError, RuntimeError), match="expected "):
            op(x.features, x.features, parameters, buffers, settings, *route)
