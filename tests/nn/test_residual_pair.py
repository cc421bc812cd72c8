import copy

import pytest
import torch

from layerzoo import nn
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


@pytest.mark.parametrize(
    "make",
    [
        lambda: hooked(pair_of("cpu")),
        lambda: pair_of("cpu").eval(),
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
