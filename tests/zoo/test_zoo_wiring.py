"""Given the same weights, each model predicts what it did in the first release.

A plain twin shares the wiring between its layers with the model, so it can't see a fault there.
"""

import zlib

import pytest
import torch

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
    model = getattr(models, name)(5, **options).double()
    for key, parameter in model.named_parameters():
        parameter.data = scattered(key, *parameter.shape) * (3 / parameter[0].numel()) ** 0.5
    inputs = scattered("points", 3, 48, 3) / 3, scattered("features", 3, 48, 2)
    with torch.no_grad():
        results = [model.train(training)(*inputs) for training in (True, False)]
    return [float((x * scattered("probe", *x.shape)).sum()) for x in results]


@pytest.mark.parametrize("name,task", RELEASED)
def test_predictions_are_those_of_the_first_release(name, task):
    assert fingerprints(name, task) == pytest.approx(RELEASED[name, task], rel=1e-7)
