"""Each fused layer against its plain twin: values, gradients and running statistics."""

import copy

import pytest
import torch
from support.plain_layers import as_plain
from support.twins import (
    assert_matches_twin,
    assert_near,
    composed,
    run,
    unsettle,
    with_exact_products,
)
from torch.utils._python_dispatch import TorchDispatchMode

from layerzoo import nn, ops
from layerzoo.nn._shared_mlp import LinearNorm, max_pool
from layerzoo.reference import batch_norm

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
modes = pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])


def graph(device, dtype=torch.float32, clouds=2, points=75, channels=6, k=7, empty=0.2):
    index = torch.rand(clouds, points, points).argsort(dim=-1)[..., :k]
    if empty:
        index = index.masked_fill(torch.rand(index.shape) < empty, -1)
        index[0, 0] = index[-1, -1] = -1
    floats = torch.rand(clouds, points, 3), torch.randn(clouds, points, channels)
    return *(x.to(device, dtype) for x in floats), index.to(device)


def prepared(layer, device, dtype=torch.float32, training=True):
    return unsettle(layer).to(device, dtype).train(training)


class Pooled(torch.nn.Module):
    def __init__(self, method, *arguments):
        super().__init__()
        self.method, self.layer = method, LinearNorm(*arguments)

    def forward(self, x):
        if self.method == "forward":
            return self.layer(x)
        return max_pool(self.layer, x, with_mean=self.method == "max_mean_pool")


def every_layer(device, width=16):
    points, features, index = graph(device)
    coarse = points[:, :20] + 0.01, features[:, :20]
    cases = [
        (nn.EdgeConv(6, width, 7), (points, features, index)),
        (nn.NeighborConv(6, width, 7), (points, features, index)),
        (nn.NeighborPool(6, width, 7), (points, features, index)),
        (nn.SetAbstraction(6, [8, 8, width], stride=2, radius=0.3, k=9), (points, features)),
        (nn.FeaturePropagation(6, 6, [width]), (points, features, *coarse)),
    ]
    return [(prepared(layer, device), inputs) for layer, inputs in cases]


@modes
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [5, 24, 264])
def test_edge_conv_matches_its_twin(device, dtype, training, width):
    layer = prepared(nn.EdgeConv(6, width, 7), device, dtype, training)
    points, features, index = graph(device, dtype)
    if dtype.itemsize == 2:
        features = with_exact_products(layer, features)
    assert_matches_twin(layer, points, features, index)


@modes
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("points,k,width", [(75, 7, 64), (333, 20, 192), (2100, 3, 128)])
def test_edge_conv_on_whole_cache_lines(device, dtype, training, points, k, width):
    """A GPU has other kernels for these. Only the first line has a norm weight of 0."""
    layer = prepared(nn.EdgeConv(6, width, k), device, dtype, training)
    points, features, index = graph(device, dtype, points=points, k=k)
    index[1, 1:40, 1] = 17
    if dtype.itemsize == 2:
        features = with_exact_products(layer, features)
    assert_matches_twin(layer, points, features, index)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_edge_conv_passes_nan_on_to_the_points_that_read_it(device, dtype):
    layer = nn.EdgeConv(6, 64, 7).to(device, dtype).eval()
    points, features, index = graph(device, dtype)
    features[1, 5] = torch.nan
    reads = (index[1] == 5).any(dim=1)
    reads[5] = True
    found = layer(points, features, index).isnan()
    assert not found[0].any()
    assert torch.equal(found[1], reads.unsqueeze(1).expand(-1, 64))


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_edge_conv_keeps_a_point_without_edges_out_of_its_statistics(device, dtype):
    layer = nn.EdgeConv(6, 64, 7).to(device, dtype)
    points, features, index = graph(device, dtype)
    index = index.masked_fill(index == 0, -1)
    features[0, 0] = torch.nan
    assert layer(points, features, index).isfinite().all()


@pytest.mark.parametrize("points,k,empty", [(300, 300, 0.5), (40, 1, 0), (2, 2, 0)])
def test_edge_conv_on_unusual_graphs(device, points, k, empty):
    points, features, index = graph(device, torch.float64, points=points, k=k, empty=empty)
    layer = prepared(nn.EdgeConv(6, 8, k, negative_slope=0), device, torch.float64)
    assert_matches_twin(layer, points, features, index.int())


@pytest.mark.parametrize("repeatable", [False, True])
def test_edge_conv_on_a_large_cloud_with_a_hub(device, repeatable, request):
    if repeatable:
        request.getfixturevalue("deterministic")
    index = torch.randint(-1, 5000, (2, 5000, 3), device=device)
    index[1, :, 1] = 17
    points, features = torch.randn(2, 2, 5000, 3, device=device, dtype=torch.float64)
    assert_matches_twin(
        prepared(nn.EdgeConv(3, 4, 3), device, torch.float64), points, features, index
    )


def test_edge_conv_by_hand(device):
    layer = nn.EdgeConv(1, 2, 2, negative_slope=0.5).to(device)
    with torch.no_grad():
        layer.linear.weight.copy_(torch.tensor([[1.0, 0.0], [1.0, 0.0]]))
        layer.norm.weight.copy_(torch.tensor([1.0, -1.0]))
    features = torch.tensor([[[0.0], [2.0], [9.0]]], device=device)
    index = torch.tensor([[[0, 1], [0, 1], [-1, -1]]], device=device)
    result = layer(features.expand(1, 3, 3), features, index)
    # The edges are 0, 2, -2 and 0: mean 0, variance 2, unbiased 8/3.
    expected = torch.tensor([[[2**0.5, 0], [0, 2**0.5], [0, 0]]], device=device)
    torch.testing.assert_close(result, expected)
    assert layer.norm.running_var.tolist() == pytest.approx([0.9 + 0.8 / 3] * 2)


def test_edge_conv_saves_nothing_per_edge_and_channel(device):
    inputs = graph(device, channels=32, k=32)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.nbytes), lambda x: x):
        nn.EdgeConv(32, 32, 32).to(device)(*inputs)
    assert max(saved) <= 2 * inputs[1].nbytes


def test_edge_conv_without_any_edge(device):
    points, features, index = graph(device, empty=1)
    found = run(prepared(nn.EdgeConv(6, 8, 7), device), (points, features, index))
    assert not found["result"].any()
    assert not found["input 1"].any()
    assert found["norm.running_var"].isfinite().all()


@pytest.mark.parametrize("layer_class", [nn.EdgeConv, nn.NeighborConv, nn.NeighborPool])
@pytest.mark.parametrize("stray", [75, -2, 2**32])
def test_an_index_out_of_range_is_refused(layer_class, stray):
    points, features, index = graph("cpu")
    index[1, 3, 2] = stray
    with pytest.raises(IndexError, match=f"got {stray}"):
        layer_class(6, 8, 7)(points, features, index)


@modes
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
def test_neighbor_pool_matches_its_twin(device, dtype, training):
    layer = prepared(nn.NeighborPool(6, 24, 7), device, dtype, training)
    assert_matches_twin(layer, *graph(device, dtype))


@modes
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
@pytest.mark.parametrize(
    "in_channels,channels,options",
    [
        (6, [16, 8, 24], {"stride": 2, "radius": 0.3, "k": 11}),
        (0, [5, 7], {"stride": 4, "radius": 0.6, "k": 70}),
        (6, [8, 16], {"stride": 3, "radius": 0.3, "normalize_offsets": True, "residual": True}),
        (6, [8], {"radius": 0.25, "k": 4, "residual": True}),
        (6, [8, 16], {}),
        (0, [8, 16], {}),
    ],
)
def test_set_abstraction_matches_its_twin(device, dtype, training, in_channels, channels, options):
    layer = prepared(nn.SetAbstraction(in_channels, channels, **options), device, dtype, training)
    points, features, _ = graph(device, dtype)
    assert_matches_twin(layer, points, features if in_channels else None)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_set_abstraction_under_autocast_far_from_the_origin(device, dtype):
    layer = prepared(nn.SetAbstraction(6, [16, 24], stride=2, radius=0.3, k=9), device)
    points, features, _ = graph(device)
    inputs = points + 4096, features
    expected = run(as_plain(layer).double(), inputs, torch.float64)
    with torch.autocast(device.type, dtype):
        found = run(layer, inputs)
    assert found["result"].dtype == dtype
    assert_near({"result": found["result"]}, {"result": expected["result"]}, 0.02)
    assert_near(found, expected, 0.15)


@modes
@pytest.mark.parametrize("in_channels", [0, 6])
def test_balls_that_are_full_or_hold_only_their_centre(device, training, in_channels):
    layer = nn.SetAbstraction(in_channels, [12, 8], stride=2, radius=0.2, k=6)
    points, features, _ = graph(device, points=600)
    points[1, :300] *= 5
    inputs = points, features if in_channels else None
    assert_matches_twin(prepared(layer, device, training=training), *inputs)


def test_a_sample_needs_no_second_sampling(device):
    points = torch.randint(4, (2, 90, 3), device=device).float()  # full of ties and duplicates
    points = ops.gather_neighbors(points, ops.farthest_point_sample(points, 80))
    layer = nn.SetAbstraction(0, [8, 8], stride=2, radius=1.5).to(device)
    torch.testing.assert_close(layer(points, sampled=True), layer(points), rtol=0, atol=0)


@modes
@pytest.mark.parametrize("skip_channels,coarse,power", [(6, 20, 1.0), (0, 2, 2.0), (6, 1, 1.0)])
def test_feature_propagation_matches_its_twin(device, training, skip_channels, coarse, power):
    layer = nn.FeaturePropagation(6, skip_channels, [16, 5], power=power)
    points, features, _ = graph(device, torch.float64)
    coarse_level = graph(device, torch.float64, points=coarse, empty=0)[:2]
    layer = prepared(layer, device, torch.float64, training)
    assert_matches_twin(layer, points, features if skip_channels else None, *coarse_level)


@modes
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("method", ["forward", "max_pool", "max_mean_pool"])
@pytest.mark.parametrize("rows,width", [(19, 5), (64, 16), (141, 264)])
def test_norm_and_pooling_match_their_twin(device, dtype, training, method, rows, width):
    layer = prepared(Pooled(method, 6, width, torch.nn.LeakyReLU(0.2)), device, dtype, training)
    x = torch.randn(3, 4, rows, 6, device=device, dtype=dtype)
    assert_matches_twin(layer, with_exact_products(layer, x) if dtype.itemsize == 2 else x)


def test_a_large_product_is_made_again_for_the_gradient(device):
    layer = prepared(Pooled("max_pool", 2, 520), device)
    x = with_exact_products(layer, torch.randn(811, 10, 2, device=device))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()), lambda x: x):
        copy.deepcopy(layer)(x)
    assert max(saved) == 811 * 520
    assert_matches_twin(layer, x)


@pytest.mark.cuda
@modes
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    "groups,rows,before,after",
    [
        (9001, 32, 32, 64),
        (3, 16, 32, 32),
        (4001, 48, 64, 96),
        (1201, 64, 128, 256),
        (701, 32, 256, 512),
    ],
)
def test_pooling_on_tensor_cores(dtype, training, groups, rows, before, after):
    layer = prepared(
        Pooled("max_pool", before, after, torch.nn.LeakyReLU(0.2)), "cuda", dtype, training
    )
    x = with_exact_products(layer, torch.randn(groups, rows, before, device="cuda", dtype=dtype))
    assert_matches_twin(layer, x)

    x[-1, 13, 0] = torch.nan
    assert layer.eval()(x).isnan().sum(dim=1).tolist() == [0] * (groups - 1) + [after]


@pytest.mark.cuda
@pytest.mark.parametrize(
    "training,dtype", [(True, torch.bfloat16), (False, torch.float16)], ids=str
)
@pytest.mark.parametrize("method", ["forward", "max_pool"])
@pytest.mark.parametrize("before", [32, 64, 128])
def test_both_gradients_of_a_unit_in_one_kernel(training, dtype, method, before):
    for groups, rows, after in [(3, 16, before), (3301, 16, before), (1203, 32, 2 * before)]:
        layer = Pooled(method, before, after, torch.nn.LeakyReLU(0.2))
        x = torch.randn(groups, rows, before, device="cuda", dtype=dtype)
        layer = prepared(layer, "cuda", dtype, training)
        assert_matches_twin(layer, with_exact_products(layer, x))


@pytest.mark.cuda
@pytest.mark.parametrize(
    "training,dtype",
    [(True, torch.bfloat16), (True, torch.float16), (False, torch.float16)],
    ids=str,
)
@pytest.mark.parametrize(
    "points,k,channels",
    [
        (75, 16, [32, 64, 64]),
        (701, 32, [64, 64, 128]),
        (333, 64, [128, 128, 256]),
        (75, 16, [32, 32, 64]),
        (75, 48, [64, 256, 96]),
    ],
)
def test_a_pooled_unit_that_takes_over_the_norm_before_it(training, dtype, points, k, channels):
    """Op by op, the same values are rounded at the same places, so few maxima move."""
    layer = nn.SetAbstraction(6, channels, radius=0.4, k=k, activation=torch.nn.LeakyReLU(0.2))
    layer, inputs = prepared(layer, "cuda", training=training), graph("cuda", points=points)[:2]
    with torch.autocast("cuda", dtype):
        with composed():
            expected = run(copy.deepcopy(layer), inputs)
        frozen = run(copy.deepcopy(layer).requires_grad_(False), inputs)
        assert_near(run(layer, inputs), expected, 0.03)
    assert_near({"input 1": frozen["input 1"]}, {"input 1": expected["input 1"]}, 0.03)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_inputs_that_give_each_thread_many_rows(dtype):
    points = torch.rand(6, 4000, 3, device="cuda", dtype=dtype)
    features, index = torch.randn(6, 4000, 8).to(points), ops.knn(points, points, 9).index
    layer = prepared(nn.EdgeConv(8, 64, 9), "cuda", dtype)
    assert_matches_twin(layer, points, with_exact_products(layer, features), index)
    layer = prepared(nn.SetAbstraction(8, [32, 32, 64], radius=0.12, k=9), "cuda")
    expected = run(as_plain(layer).double(), (points, features), torch.float64)
    with torch.autocast("cuda", torch.bfloat16, enabled=dtype == torch.bfloat16):
        found = run(layer, (points, features), torch.float32)
    assert_near(found, expected, 2e-3 if dtype == torch.float32 else 0.2)


@pytest.mark.parametrize("method", ["forward", "max_pool", "edges"])
def test_a_large_mean_leaves_the_variance_intact(device, method):
    points, features, index = graph(device, channels=1)
    layer = nn.EdgeConv(1, 8, 7) if method == "edges" else Pooled(method, 1, 8)
    inputs = (points, features + 1e4, index) if method == "edges" else (features + 1e4,)
    layer = layer.to(device)
    expected, found = run(as_plain(layer).double(), inputs, torch.float64), run(layer, inputs)
    (name,) = [name for name in found if name.endswith("running_var")]
    torch.testing.assert_close(found[name].double(), expected[name], rtol=1e-3, atol=0)


@pytest.mark.parametrize("method", ["max_pool", "edges"])
def test_a_max_passes_nan_on_to_its_own_group(device, method):
    points, features, index = graph(device, empty=0)
    features[1, 5, 0] = torch.nan
    layer = nn.EdgeConv(6, 8, 7) if method == "edges" else Pooled(method, 6, 8)
    inputs = (points, features, index) if method == "edges" else (features,)
    layer = prepared(layer, device, training=False)
    found = layer(*inputs)
    assert found.isnan().any()
    torch.testing.assert_close(found, as_plain(layer)(*inputs), equal_nan=True)


@pytest.mark.parametrize(
    "settings", [{"momentum": 0.4}, {"momentum": None}, {"track_running_stats": False}]
)
def test_other_settings_of_the_norm(device, settings):
    layer = nn.EdgeConv(6, 8, 7)
    layer.norm = torch.nn.BatchNorm1d(8, eps=0.1, **settings)
    for training in (True, True, False):
        assert_matches_twin(layer.to(device).train(training), *graph(device))


def test_a_frozen_norm_keeps_its_statistics(device):
    layer = prepared(nn.EdgeConv(6, 8, 7), device)
    layer.norm.eval()
    assert_matches_twin(layer, *graph(device))
    assert layer.norm.num_batches_tracked == 0


def test_gradients_that_are_views_at_odd_addresses(device):
    layer, x = prepared(LinearNorm(6, 8), device), torch.randn(40, 6, device=device)
    upstream = torch.randn(321, device=device)[1:].view(40, 8)
    found, expected = (
        torch.autograd.grad(module(x), module.linear.weight, upstream)
        for module in (layer, as_plain(layer))
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@modes
def test_an_empty_batch(device, training):
    for layer, inputs in every_layer(device):
        before = {name: value.clone() for name, value in layer.named_buffers()}
        found = run(layer.train(training), [x[:0] for x in inputs])
        assert found["result"].shape[::2] == (0, 16)
        assert_near({name: found[name] for name in before}, before, 0)


def test_results_repeat_in_deterministic_mode(device, deterministic):
    for layer, inputs in every_layer(device, width=64):
        state = {name: value.clone() for name, value in layer.state_dict().items()}
        first = run(layer, inputs)
        for _ in range(5):
            layer.load_state_dict(state)
            assert_near(run(layer, inputs), first, 0)


def test_each_step_matches_its_reference_and_its_fake_kernel():
    calls = []

    class CompareWithReference(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            if op.__name__.startswith("_norm_") and not op.__name__.startswith("_norm_act"):
                step = op.__name__.removeprefix("_norm_").removesuffix(".default")
                expected = getattr(batch_norm, step)(*args)
                torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4)
                calls.append((op, args))
            return result

    cases = every_layer("cpu")
    cases.append((prepared(Pooled("max_mean_pool", 6, 8), "cpu"), (graph("cpu")[1],)))
    cases.append((prepared(nn.SetAbstraction(0, [8, 8]), "cpu"), (graph("cpu")[0],)))
    with CompareWithReference():
        for training in (True, False):
            for layer, inputs in cases:
                run(layer.train(training), inputs)
    steps = dict(calls)
    assert len(steps) == 12
    for op, args in steps.items():
        args = [x.detach() if isinstance(x, torch.Tensor) else x for x in args]
        torch.library.opcheck(op, args, test_utils=("test_schema", "test_faketensor"))


def test_mistakes_are_named():
    points, features, index = graph("cpu")
    edge_conv, stage = nn.EdgeConv(6, 8, 7), nn.SetAbstraction(6, [8], radius=0.5)
    for error, message, call in [
        (
            ValueError,
            r"features must have shape \(2, 75, 6\)",
            lambda: edge_conv(points, points, index),
        ),
        (
            ValueError,
            r"index must have shape \(2, 75, k\)",
            lambda: edge_conv(points, features, index[:1]),
        ),
        (
            TypeError,
            "index must be a tensor of int",
            lambda: edge_conv(points, features, index.float()),
        ),
        (ValueError, "index must have 1 to", lambda: edge_conv(points, features, index[..., :0])),
        (ValueError, "features must have shape .* got None", lambda: stage(points)),
        (ValueError, r"points must have shape \(B, N, 3\)", lambda: stage(points.mT, features)),
        (ValueError, "at least one point", lambda: stage(points[:, :0], features[:, :0])),
        (ValueError, "more than one value per channel", lambda: LinearNorm(6, 8)(features[0, :1])),
        (ValueError, "negative_slope", lambda: nn.EdgeConv(6, 8, 7, negative_slope=-0.1)),
        (ValueError, "channels must hold", lambda: nn.FeaturePropagation(6, 6, [])),
        (ValueError, "radius must be above 0", lambda: nn.SetAbstraction(6, [8], radius=0)),
        (ValueError, "need a radius", lambda: nn.SetAbstraction(6, [8], stride=2)),
        (ValueError, "residual needs", lambda: nn.SetAbstraction(0, [8], radius=1, residual=True)),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_neighbor_pool_gives_a_tie_to_the_first_slot(device):
    layer = prepared(nn.NeighborPool(6, 8, 7), device, torch.float64, training=False)
    points, features, index = graph(device, torch.float64)
    # Each point has copies, whose features are equal in any arithmetic.
    points, features = points[:, :3].repeat(1, 25, 1), torch.zeros_like(features)
    assert_matches_twin(layer, points, features, index)
