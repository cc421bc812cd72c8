"""A data set: helices of one, two or three turns."""

import numpy

from layerzoo.data import CloudSet, Splits


def load_helices(num_points: int, size: int = 600, noise: float = 0.02) -> Splits:
    """`num_points` is `data.num_points`; the other options come from helices.yaml."""
    rng = numpy.random.default_rng(0)

    def make(count: int) -> CloudSet:
        labels = numpy.arange(count) % 3
        height = rng.uniform(-1, 1, (count, num_points))
        angle = numpy.pi * ((labels[:, None] + 1) * height + rng.uniform(0, 2, (count, 1)))
        points = numpy.stack([numpy.cos(angle), numpy.sin(angle), height], axis=2)
        return CloudSet(points + rng.normal(0, noise, points.shape), labels)

    return Splits(train=make(size), test=make(size // 4), class_names=["one", "two", "three"])
