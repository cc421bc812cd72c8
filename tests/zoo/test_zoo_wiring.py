"""Given the same weights, each model predicts what it did when it was released.

A plain twin shares the wiring between its layers with the model, so it can't see a fault there.
"""

import zlib

import pytest
import torch
from support.scene_networks import without_randomness

from layerzoo import models

# The fingerprints in training and in eval mode.
RELEASED = {
    ("Stack", "classification"): (1.035973565, -0.09678209065),
    ("Stack", "segmentation"): (0.5778132816, -20.94270244),
    ("Stack", "reconstruction"): (-4.805793803, -3.900626784),
    ("DGCNN", "classification"): (2.347459204, 3.159490672),
    ("DGCNN", "segmentation"): (1.770532351, -11.67417263),
    ("DGCNN", "reconstruction"): (-4.786408287, -5.92508441),
    ("PointNet2", "classification"): (1.48991466, 1.336551615),
    ("PointNet2", "segmentation"): (-6.657212546, -16.25600836),
    ("PointNet2", "reconstruction"): (-3.96954786, -3.377211179),
    ("PointNeXt", "classification"): (1.117763644, 1.74196383),
    ("PointNeXt", "segmentation"): (-8.855986041, -24.10578433),
    ("PointNeXt", "reconstruction"): (-3.283051281, -2.08090524),
}


def scattered(name, *shape):
    """Values in [-1, 1) that depend on no random generator."""
    count = torch.Size(shape).numel()
    numbers = (torch.arange(count) + zlib.crc32(name.encode()) % 9973) ** 2 * 48271 % 65521
    return numbers.view(shape).double() / 32760.5 - 1


def fingerprints(name, task):
    options = {"in_features": 2, "task": task, "num_points": 7, "dropout": 0.0}
    inputs = scattered("points", 3, 48, 3) / 3, scattered("features", 3, 48, 2)
    return fingerprints_of(getattr(models, name)(5, **options), *inputs)


def fingerprints_of(model, *inputs):
    for key, parameter in model.double().named_parameters():
        parameter.data = scattered(key, *parameter.shape) * (3 / parameter[0].numel()) ** 0.5
    with torch.no_grad():
        results = [model.train(training)(*inputs) for training in (True, False)]
    return [float((x * scattered("probe", *x.shape)).sum()) for x in results]


@pytest.mark.parametrize("name,task", RELEASED)
def test_predictions_are_those_of_the_first_release(name, task):
    assert fingerprints(name, task) == pytest.approx(RELEASED[name, task], rel=1e-7)


# Taken from code that gave the authors' logits, a test of which needs data from outside.
SCENE_NETWORKS = {
    ("spunet", "segmentation", 0): (42.14971921, 19.16100151),
    ("spunet", "classification", 0): (-1.646128749, -3.029969755),
    ("spunet", "segmentation", 6): (13.4891114, 13.37028028),
    ("ptv3", "segmentation", 0): (112.8820395, 157.7688125),
    ("ptv3", "classification", 0): (-0.6603854294, 12.21384955),
    ("ptv3", "segmentation", 6): (14.11938996, 14.02006896),
    ("litept", "segmentation", 0): (67.25560569, 16.90299995),
    ("litept", "classification", 0): (-0.004691367076, -0.2314685044),
    ("litept", "segmentation", 6): (13.38134553, 13.95400312),
}


def scene_fingerprints(name, task, point_width):
    depths = {} if name == "spunet" else {"depths": [1, 4, 4]}  # four blocks follow every curve
    model = without_randomness(name, task=task, point_width=point_width, **depths)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0
    inputs = scattered("points", 400, 3) * 3, scattered("features", 400, 2)
    return fingerprints_of(model, *inputs, torch.tensor([0, 250, 340, 400]))


@pytest.mark.parametrize("name,task,point_width", SCENE_NETWORKS)
def test_scene_networks_keep_their_predictions(name, task, point_width):
    expected = SCENE_NETWORKS[name, task, point_width]
    assert scene_fingerprints(name, task, point_width) == pytest.approx(expected, rel=1e-6)


def test_xyz_features_put_the_coordinates_before_the_features():
    shown, fed = (
        models.PointNet2(5, in_features=2, xyz_features=True),
        models.PointNet2(5, in_features=5),
    )
    fed.load_state_dict(shown.state_dict())
    points, features = torch.rand(2, 20, 3), torch.randn(2, 20, 2)
    expected = fed.encoder(points, torch.cat([points, features], dim=2))[-1].features
    torch.testing.assert_close(shown.encoder(points, features)[-1].features, expected)


def test_a_pointnext_stage_that_keeps_every_point_keeps_the_width_and_the_radius():
    encoder = models.PointNeXt(5, width=4, strides=(2, 1, 2, 2), radius=1, radius_scaling=3).encoder
    assert encoder.channels == [4, 8, 8, 16, 32]
    assert [stage.radius for stage in encoder.stages] == [1, 3, 3, 9]
