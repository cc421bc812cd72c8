"""All that stands between a file and a segmentation model. Checkpoints keep it."""

from dataclasses import asdict, dataclass, fields
from typing import Any

import numpy as np

from layerzoo.data.scenes.scene import AXES_WITH_UP_LAST, Layout, Scene

# In deviations. A saturated return or a no-data value must not swamp its neighbours.
_FEATURE_LIMIT = 6.0


@dataclass(frozen=True)
class Preprocessing:
    label_field: str
    classes: dict[str, list[int]]
    layout: Layout
    num_points: int
    feature_mean: list[float]
    # 1 / deviation, and 0 for a feature that was constant in training.
    feature_gain: list[float]

    def to_dict(self) -> dict[str, Any]:
        values = asdict(self)
        return {**values.pop("layout"), **values}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Preprocessing":
        layout = Layout(**{field.name: values[field.name] for field in fields(Layout)})
        own = {field.name: values[field.name] for field in fields(cls) if field.name != "layout"}
        return cls(layout=layout, **own)

    def model_input(self, scene: Scene, index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """These points of one crop, with its square on [-1, 1] and its floor at 0, and features."""
        points = scene.points.take(index, axis=0)
        x, y, z = points.T
        # The floor is a low point but not the lowest, which in LiDAR is often noise.
        floor = np.partition(z, len(z) // 100)[len(z) // 100]
        points -= [(x.min() + x.max()) / 2, (y.min() + y.max()) / 2, floor]
        points *= 2 / self.layout.crop_size
        points = points.astype(np.float32)
        if self.layout.up_axis != "z":
            points = points[:, np.argsort(AXES_WITH_UP_LAST[self.layout.up_axis])]

        features = scene.features.take(index, axis=0)
        features -= np.asarray(self.feature_mean, np.float32)
        features[~np.isfinite(features)] = 0
        features *= np.asarray(self.feature_gain, np.float32)
        return points, features.clip(-_FEATURE_LIMIT, _FEATURE_LIMIT)

    def unfamiliar_fields(self, scene: Scene) -> list[str]:
        """Fields whose values mostly lie far outside those of training, as in another unit."""
        scaled = self.model_input(scene, np.linspace(0, len(scene.points) - 1, 1000).astype(int))[1]
        clipped = (abs(scaled) == _FEATURE_LIMIT).mean(axis=0)
        fields = zip(self.layout.features, clipped, strict=False)
        return [name for name, share in fields if share > 0.5]


def feature_moments(features: np.ndarray) -> np.ndarray:
    """Count, mean and variance of each channel's finite values, (3, C)."""
    moments = np.zeros((3, features.shape[1]))
    for channel, column in enumerate(features.T):
        values = column[np.isfinite(column)].astype(np.float64)
        if len(values):
            moments[:, channel] = len(values), values.mean(), values.var()
    return moments


def feature_scaling(moments: list[np.ndarray]) -> tuple[list[float], list[float]]:
    """The mean and gain that standardise the features of all these scenes together."""
    counts, means, variances = np.stack(moments, axis=1)
    shares = counts / counts.sum(axis=0).clip(min=1)
    mean = (shares * means).sum(axis=0)
    deviation = np.sqrt((shares * (variances + (means - mean) ** 2)).sum(axis=0))
    varies = deviation > 1e-12 * abs(mean)
    gain = np.divide(1, deviation, out=np.zeros_like(mean), where=varies)
    return mean.tolist(), gain.tolist()
