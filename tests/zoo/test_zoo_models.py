import io
import math

import pytest
import torch
from support.cli import TINY_SHAPES, train
from support.plain_layers import as_plain
from support.twins import assert_near, run, unsettle

from layerzoo.checkpoint import load_model
from layerzoo.models import DGCNN, PointNet2, PointNeXt, Stack
from layerzoo.nn import EdgeConv, NeighborPool

SMALL = {
    Stack: {"widths": (8, 16), "embedding": 16, "k": 6},
    DGCNN: {"widths": (8, 16), "embedding": 16, "k": 6},
    PointNet2: {"widths": ((8, 8), (8, 16)), "global_widths": (16, 16), "radii": (0.4, 0.8)},
    PointNeXt: {"width": 8, "strides": (2, 2), "radius": 0.4},
}
models = pytest.mark.parametrize("model_class", SMALL)


def small(model_class, device, **options):
    model = model_class(5, in_features=2, dropout=0.0, **SMALL[model_class], **options)
    inputs = torch.rand(4, 70, 3, device=device), torch.randn(4, 70, 2, device=device)
    return unsettle(model).to(device), inputs


@pytest.mark.parametrize(
    "model_class,options,count",
    [
        (DGCNN, {}, 1_809_576),
        (PointNet2, {}, 1_472_360),
        (PointNeXt, {}, 1_373_512),
        (PointNeXt, {"width": 64}, 4_523_112),
    ],
)
def test_published_parameter_counts(model_class, options, count):
    assert sum(p.numel() for p in model_class(40, **options).parameters()) == count


@pytest.mark.parametrize(
    "model_class,shapes,radii",
    [
        (DGCNN, [(1024, 64), (1024, 64), (1024, 128), (1024, 256)], []),
        (PointNet2, [(1024, 3), (512, 128), (128, 256)], [0.2, 0.4]),
        (
            PointNeXt,
            [(1024, 32), (512, 64), (256, 128), (128, 256), (64, 512)],
            [0.15, 0.225, 0.3375, 0.50625],
        ),
    ],
)
def test_published_levels(model_class, shapes, radii):
    encoder = model_class(40).encoder
    levels = encoder(torch.rand(1, 1024, 3))
    assert [level.features.shape[1:] for level in levels] == shapes
    assert [level.points.shape[1] for level in levels] == [points for points, _ in shapes]
    assert encoder.channels == [width for _, width in shapes]
    assert [stage.radius for stage in getattr(encoder, "stages", [])] == pytest.approx(radii)


@models
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
def test_a_model_matches_its_twin(device, model_class, training):
    model, inputs = small(model_class, device)
    model = model.double().train(training)
    expected = run(as_plain(model), inputs, torch.float64)
    assert_near(run(model, inputs, torch.float64), expected, 1e-8)


@models
@pytest.mark.parametrize("task", ["classification", "segmentation", "reconstruction"])
@pytest.mark.parametrize("points", [1, 32])
def test_tiny_clouds(device, model_class, task, points):
    options = {"task": task, "num_points": 7, "dropout": 0.0, "in_features": 2}
    model = unsettle(model_class(40, **options, **SMALL[model_class])).to(device, torch.float64)
    inputs = torch.rand(3, points, 5, device=device, dtype=torch.float64).split([3, 2], dim=2)
    expected, found = run(as_plain(model), inputs), run(model, inputs)
    shapes = {"classification": (40,), "segmentation": (points, 40), "reconstruction": (7, 3)}
    assert found["result"].shape == (3, *shapes[task])
    assert_near(found, expected, 1e-6)


@models
def test_evaluation_repeats_and_ignores_the_rest_of_the_batch(device, model_class):
    model, (points, features) = small(model_class, device)
    first = model.eval()(points, features)
    assert torch.equal(model(points, features), first)
    torch.testing.assert_close(model(points[2:3], features[2:3]), first[2:3])


@models
def test_autocast_trains_every_parameter(device, model_class):
    model, inputs = small(model_class, device)
    expected = run(as_plain(model.eval()), inputs)
    with torch.autocast(device.type, torch.float16):
        found = run(model, inputs)
    assert found["result"].dtype == torch.float16
    assert all(p.grad.dtype == torch.float32 for p in model.parameters())
    assert_near({"result": found["result"]}, {"result": expected["result"]}, 0.01)
    assert_near(found, expected, 0.1)  # Rounding moves a few maxima.


@models
def test_per_sample_gradients(model_class):
    model, (points, features) = small(model_class, "cpu")
    weights = dict(model.double().eval().named_parameters())
    clouds = points[:2, None, :20].double(), features[:2, None, :20].double()

    def loss(weights, *cloud):
        return torch.func.functional_call(model, weights, cloud).sin().sum()

    found = torch.func.vmap(torch.func.grad(loss), (None, 0, 0))(weights, *clouds)
    for number, cloud in enumerate(zip(*clouds, strict=True)):
        expected = torch.autograd.grad(loss(weights, *cloud), list(weights.values()))
        torch.testing.assert_close([each[number] for each in found.values()], list(expected))


@pytest.mark.slow
@models
def test_a_model_compiles_as_one_graph(device, model_class):
    model, inputs = small(model_class, device)
    expected = run(as_plain(model), inputs)
    model.compile(fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager")
    assert_near(run(model, inputs), expected, 2e-3)


@pytest.mark.slow
@models
def test_a_model_exports_with_a_free_batch_size(model_class):
    model, inputs = small(model_class, "cpu")
    batch = {0: torch.export.Dim("batch", max=1024)}
    stored = io.BytesIO()
    torch.export.save(
        torch.export.export(model.eval(), inputs, dynamic_shapes=(batch, batch)), stored
    )
    stored.seek(0)
    inputs = [x[:3] for x in inputs]
    found, expected = run(torch.export.load(stored).module(), inputs), run(model, inputs)
    assert_near(found, expected, 1e-6)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="one entry for each stage"):
        PointNet2(40, strides=(2, 2, 2))
    with pytest.raises(ValueError, match="task must be one of"):
        DGCNN(40, task="detection")
    with pytest.raises(ValueError, match="features must have shape"):
        PointNeXt(40, in_features=2)(torch.rand(2, 32, 3))


@pytest.mark.slow
@pytest.mark.parametrize(
    "choice,kind",
    [
        ("model=dgcnn", DGCNN),
        ("model=pointnet2", PointNet2),
        ("model=pointnext", PointNeXt),
        ("layer=edge_conv", EdgeConv),
        ("layer=neighbor_pool", NeighborPool),
    ],
)
def test_each_config_trains(tmp_path, choice, kind):
    result = train(tmp_path / "run", *TINY_SHAPES, choice)
    assert result["backend"] == "cpu"
    assert 0 < result["test"]["loss"] < math.inf
    modules = list(load_model(tmp_path / "run/checkpoints/last.ckpt").modules())
    assert kind in map(type, modules)
    for norm in modules:
        if isinstance(norm, torch.nn.BatchNorm1d):
            assert norm.num_batches_tracked == 4
            assert norm.bias.any()  # It starts at 0, where weight decay would leave it.


@pytest.mark.parametrize("task", ["classification", "segmentation"])
@pytest.mark.parametrize("model", [Stack, DGCNN, PointNet2, PointNeXt])
def test_dropout_reaches_the_head(model, task):
    modules = model(3, task=task, dropout=0.125).modules()
    assert {module.p for module in modules if isinstance(module, torch.nn.Dropout)} == {0.125}
