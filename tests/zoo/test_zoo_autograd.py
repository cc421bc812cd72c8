"""The fused layers act as plain modules do under hooks, other children and higher derivatives."""

import copy
from functools import partial

import pytest
import torch
from support.plain_layers import as_plain
from support.twins import assert_matches_twin, assert_near, composed, run, unsettle
from torch import func
from torch.autograd.functional import jacobian
from torch.nn.utils import parametrizations, prune, spectral_norm
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from layerzoo import models, nn, ops
from layerzoo.nn import _eager

STAGE = {"stride": 2, "radius": 0.5, "k": 4}
LAYERS = {
    "edge_conv": partial(nn.EdgeConv, 4, 8, 3),
    "neighbor_conv": partial(nn.NeighborConv, 4, 8, 3),
    "neighbor_pool": partial(nn.NeighborPool, 4, 8, 3),
    "stage": partial(nn.SetAbstraction, 4, [8, 8, 8], **STAGE),
    "residual_stage": partial(
        nn.SetAbstraction, 4, [8, 8], residual=True, normalize_offsets=True, **STAGE
    ),
    "global_stage": partial(nn.SetAbstraction, 4, [8, 8]),
    "propagation": partial(nn.FeaturePropagation, 4, 4, [8, 8]),
}
layers = pytest.mark.parametrize("name", LAYERS)
modes = pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])


def case(name, device="cpu", **options):
    layer = unsettle(LAYERS[name](**options)).to(device, torch.float64)
    points, features = (torch.rand(2, 12, c, device=device, dtype=torch.float64) for c in (3, 4))
    if isinstance(layer, nn.SetAbstraction):
        return layer, [points, features]
    if name == "propagation":
        return layer, [points, features, points[:, :5] + 0.01, features[:, :5].cos()]
    index = ops.knn(points, points, 3).index
    index[0, 1, 2] = -1
    return layer, [points, features, index]


def features_of(result):
    return result[1] if isinstance(result, tuple) else result


def as_function(layer, inputs, place=1):
    return lambda x: features_of(layer(*inputs[:place], x, *inputs[place + 1 :]))


@layers
@modes
@pytest.mark.parametrize("place", [0, 1], ids=["points", "features"])
def test_a_gradient_penalty(device, name, training, place):
    layer, inputs = case(name, device)
    if name == "edge_conv" and place == 0:
        pytest.skip("EdgeConv doesn't read the points")

    def penalty(layer):
        x = inputs[place].clone().requires_grad_()
        loss = as_function(layer.train(training), inputs, place)(x).sin().sum()
        slopes = torch.autograd.grad(loss, [x, *layer.parameters()], create_graph=True)
        total = sum(slope.square().sum() for slope in slopes)
        return torch.autograd.grad(total, [x, *layer.parameters()]), list(layer.buffers())

    expected = penalty(as_plain(layer))
    assert_close(penalty(layer), expected, rtol=1e-6, atol=1e-6)


def test_a_second_derivative_sees_the_same_dropout_and_the_weights_of_its_call():
    head = models.DGCNN(3, widths=[4], embedding=4).head.output.double()
    x = torch.randn(6, 8, dtype=torch.float64, requires_grad=True)
    weights = {name: (p * 1.5).detach().requires_grad_() for name, p in head.named_parameters()}
    loss = func.functional_call(head, weights, x).sin().sum()
    head.eval()
    leaves = [x, *weights.values()]
    first = torch.autograd.grad(loss, leaves, retain_graph=True)
    assert_close(torch.autograd.grad(loss, leaves, create_graph=True), first)


@layers
def test_every_way_to_a_jacobian_agrees(device, name):
    layer, inputs = case(name, device)
    call, x = as_function(layer.eval(), inputs), inputs[1]
    expected = jacobian(as_function(as_plain(layer), inputs), x, vectorize=True)
    assert_close(jacobian(call, x, vectorize=True), expected)
    upstream, tangent = torch.randn_like(call(x)), torch.randn_like(x)
    pulled = torch.tensordot(upstream, expected, upstream.dim())
    assert_close(func.grad(lambda x: (call(x) * upstream).sum())(x), pulled)
    assert_close(func.jvp(call, (x,), (tangent,))[1], torch.tensordot(expected, tangent, 3))
    assert_close(func.vmap(call)(torch.stack([x, tangent])), torch.stack([call(x), call(tangent)]))


@pytest.mark.parametrize("name", ["edge_conv", "neighbor_conv", "stage"])
def test_running_statistics_move_under_vmap_only_if_each_sample_has_its_own(name):
    layer, inputs = case(name)
    with pytest.raises(RuntimeError, match="can't update its running statistics"):
        func.vmap(as_function(layer, inputs))(inputs[1][None])
    members = [layer, unsettle(copy.deepcopy(layer))]
    weights, buffers = func.stack_module_state(members)
    call = func.vmap(lambda *state: features_of(func.functional_call(layer, state, (*inputs,))))
    found = call(weights, buffers)
    assert_close(found, torch.stack([features_of(member(*inputs)) for member in members]))
    assert_close(buffers, func.stack_module_state(members)[1])


@pytest.mark.parametrize("name", [*LAYERS, "cupy_pool", "head"])
def test_a_hook_on_any_child_is_called_once_and_changes_nothing(name):
    if name == "head":
        layer = unsettle(models.DGCNN(3, k=3, widths=[4], embedding=4, dropout=0)).double()
        inputs = [torch.rand(4, 9, 3, dtype=torch.float64), None]
    elif name == "cupy_pool":
        layer, inputs = unsettle(nn.CupyPool(4, 8, 3)).double(), case("edge_conv")[1]
    else:
        layer, inputs = case(name)
    expected = run(copy.deepcopy(layer), inputs)
    for child, module in layer.named_modules():
        if isinstance(module, torch.nn.ModuleList):
            continue
        hooked, calls = copy.deepcopy(layer), []
        hooked.get_submodule(child).register_forward_hook(lambda *_, to=calls: to.append(1))
        assert_near(run(hooked, inputs), expected, 1e-9)
        assert calls == [1], child


class LowRank(torch.nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down = torch.nn.Linear(base.in_features, 1).double()
        self.up = torch.nn.Linear(1, base.out_features).double()

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


CHANGES = {
    "spectral_norm": spectral_norm,
    "parametrization": parametrizations.spectral_norm,
    "pruning": partial(prune.random_unstructured, name="weight", amount=0.5),
    "low_rank": LowRank,
    "bias": lambda old: torch.nn.Linear(old.in_features, old.out_features).double(),
}


@layers
@pytest.mark.parametrize("change", CHANGES)
def test_changed_linear_maps_take_effect(name, change):
    layer, inputs = case(name)
    twin = as_plain(layer)
    for module in (layer, twin):
        torch.manual_seed(0)
        for child, linear in list(module.named_modules()):
            if isinstance(linear, torch.nn.Linear):
                module.set_submodule(child, CHANGES[change](linear))
    for _ in range(2):
        assert_near(run(layer, inputs), run(twin, inputs), 1e-9)


@layers
@pytest.mark.parametrize(
    "options",
    [
        {"norm": "layer_norm", "activation": "gelu"},
        {"norm": None, "activation": torch.tanh},
        {"activation": "leaky_relu"},
        {"activation": "gelu"},
        {"activation": torch.nn.LeakyReLU(-0.5)},
        {"norm": partial(torch.nn.BatchNorm1d, affine=False), "activation": None},
    ],
    ids=["layer_norm", "no_norm", "leaky", "gelu", "not_monotone", "not_affine"],
)
def test_other_norms_and_activations(name, options):
    layer, inputs = case(name, **options)
    kinds = {type(module) for module in layer.modules()}
    assert torch.nn.ReLU not in kinds
    assert (torch.nn.LayerNorm in kinds) == (options.get("norm") == "layer_norm")
    assert_matches_twin(layer, *inputs)


@layers
def test_frozen_weights_and_checkpointing(device, name):
    layer, inputs = case(name, device)
    expected = run(as_plain(layer), inputs)
    x = inputs[1].clone().requires_grad_()
    upstream = torch.randn(expected["result"].shape, generator=torch.Generator().manual_seed(0))
    for learnt in (False, True):
        for parameter in layer.parameters():
            parameter.requires_grad_(learnt and parameter.dim() == 1)
        result = checkpoint(as_function(layer, inputs), x, use_reentrant=False)
        assert_close(
            torch.autograd.grad(result, x, upstream.bfloat16().to(x))[0], expected["input 1"]
        )


@layers
def test_weights_that_are_views_of_one_buffer(device, name):
    layer, inputs = case(name, device)
    flat = torch.nn.utils.parameters_to_vector(layer.parameters()).detach()
    torch.nn.utils.vector_to_parameters(torch.cat([flat[:1], flat])[1:], layer.parameters())
    assert_matches_twin(layer, *inputs)


@pytest.mark.parametrize("name", sorted(set(LAYERS) - {"neighbor_pool"}))
def test_eager_mode_runs_a_layer_as_one_call(name, monkeypatch):
    layer, inputs = case(name)
    calls, forward = [], _eager._forward
    monkeypatch.setattr(_eager, "_forward", lambda *a: calls.append(a) or forward(*a))
    layer(*inputs)
    with torch.inference_mode():
        found = layer.eval()(*inputs)
    with composed():
        assert_close(found, layer(*inputs))
    assert len(calls) == 2


@pytest.mark.parametrize("layer_class", [nn.NeighborPool, nn.CupyPool, nn.NeighborConv])
def test_a_cloud_far_from_the_origin(device, layer_class):
    layer = layer_class(4, 8, 5).to(device)
    points, features = torch.randint(128, (2, 60, 3)).to(device) / 128, torch.randn(2, 60, 4)
    inputs = features.to(device), ops.knn(points, points, 5).index
    expected = run(copy.deepcopy(layer), (points, *inputs))
    far = points + points.new_tensor([1e5, -1e5]).view(2, 1, 1)
    assert_near(run(layer, (far, *inputs)), expected, 1e-5)
