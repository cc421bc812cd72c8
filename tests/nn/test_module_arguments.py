import math

import pytest
import torch

from layerzoo import models, nn, ops

LOCAL_LAYERS = [nn.NeighborConv, nn.EdgeConv, nn.NeighborPool, nn.CupyPool]
MODELS = [models.Stack, models.DGCNN, models.PointNet2, models.PointNeXt]


def graph():
    points = torch.rand(2, 9, 3)
    return points, torch.rand(2, 9, 4), ops.knn(points, points, 3).index


@pytest.mark.parametrize("layer_class", LOCAL_LAYERS)
def test_a_local_layer_names_each_mistake(layer_class):
    for position, name in enumerate(["in_channels", "out_channels", "k"]):
        with pytest.raises(ValueError, match=f"{name} must be at least 1"):
            layer_class(*(0 if at == position else 4 for at in range(3)))
    layer, (points, features, index) = layer_class(4, 8, 3), graph()
    assert layer(points.double(), features, index).dtype == torch.float32
    with pytest.raises(TypeError, match=r"features must be torch\.float32 like the weights"):
        layer(points, features.double(), index)
    with pytest.raises(ValueError, match="index must be on cpu"):
        layer(points, features, index.to("meta"))
    for stray in (-2, 9):
        with pytest.raises(IndexError, match=f"index must be between -1 and 8, got {stray}"):
            layer(points, features, torch.full_like(index, stray))
    with pytest.raises(ValueError, match="features must be on meta like the weights"):
        layer.to("meta")(points, features, index)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_stages_take_coordinates_wider_than_their_weights(device, dtype):
    down = nn.SetAbstraction(4, [8], stride=3, radius=0.5).to(device, dtype)
    up = nn.FeaturePropagation(8, 4, [8]).to(device, dtype)
    points, features = (x.to(device, torch.float64) for x in graph()[:2])
    coarse = down(points, features.to(dtype))
    assert up(points, features.to(dtype), *coarse).dtype == dtype
    for call in (lambda: down(points, features), lambda: up(points, features, *coarse)):
        with pytest.raises(TypeError, match=f"features must be {dtype} like the weights"):
            call()


@pytest.mark.parametrize("model_class", MODELS)
def test_a_model_names_each_mistake(model_class):
    model, (points, features, _) = model_class(in_features=4), graph()
    with pytest.raises(TypeError, match=r"points must be torch\.float32 like the weights"):
        model(points.double(), features)
    with pytest.raises(ValueError, match="features must be on cpu"):
        model(points, features.to("meta"))
    with pytest.raises(ValueError, match="points must hold at least one point"):
        model(points[:, :0], features[:, :0])
    with pytest.raises(ValueError, match="in_features must be at least 0"):
        model_class(in_features=-1)


def test_a_layer_with_a_result_of_the_wrong_width_is_named():
    class Unchanged(torch.nn.Identity):
        def forward(self, points, features, index):
            return features

    with pytest.raises(ValueError, match=r"result of Unchanged must have shape \(2, 9, 32\)"):
        models.Stack(layer=Unchanged)(graph()[0])


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: nn.QuadraticLoss(reduction="max"), ValueError, "reduction must be one of"),
        (lambda: nn.QuadraticLoss(scale="2"), TypeError, "scale must be a number"),
        (lambda: nn.CrossEntropyLoss(label_smoothing=3), ValueError, "label_smoothing must be"),
        (lambda: nn.CrossEntropyLoss(focal_gamma=-1), ValueError, "focal_gamma must be"),
        (lambda: nn.CrossEntropyLoss(weight=3), TypeError, "weight must be a list"),
        (lambda: nn.EdgeConv(4, 4, 3, negative_slope=math.inf), ValueError, "negative_slope"),
        (lambda: nn.SetAbstraction(4, 8), TypeError, "channels must be a list"),
        (lambda: nn.SetAbstraction(4, [8], radius="1"), TypeError, "radius must be a number"),
        (lambda: nn.FeaturePropagation(4, 0, [8], power=-1), ValueError, "power must be"),
        (lambda: models.Stack(widths=8), TypeError, "widths must be a list"),
        (lambda: models.Stack(layer="edge_conv"), TypeError, "layer must be a class"),
        (lambda: models.Stack(layer=nn.EdgeConv(3, 4, 5)), TypeError, "got a built module"),
        (lambda: models.Stack(dropout="half"), TypeError, "dropout must be a number"),
        (lambda: models.DGCNN(embedding=0), ValueError, "embedding must be at least 1"),
        (lambda: models.PointNet2(k=16), TypeError, "k must be a list"),
        (lambda: models.PointNet2(widths=(8, 8)), TypeError, "stage's widths must be a list"),
        (lambda: models.PointNet2(global_widths=[]), ValueError, "global_widths must hold"),
        (lambda: models.PointNeXt(strides=2), TypeError, "strides must be a list"),
        (lambda: models.PointNeXt(radius_scaling=0), ValueError, "radius_scaling must be above"),
    ],
)
def test_a_bad_option_is_named_when_the_module_is_built(build, error, message):
    with pytest.raises(error, match=message):
        build()
