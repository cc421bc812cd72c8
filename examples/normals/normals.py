"""Normal estimation. In this folder: layerzoo train --config-dir configs experiment=normals"""

import torch
import torch.nn.functional as F

from layerzoo.data import CloudSet, Splits
from layerzoo.tasks import Regression


def load_ellipsoids(num_points: int, train_size: int = 512, test_size: int = 64) -> Splits:
    def ellipsoids(count: int, seed: int) -> CloudSet:
        generator = torch.Generator().manual_seed(seed)
        sphere = F.normalize(torch.randn(count, num_points, 3, generator=generator), dim=-1)
        radii = 0.3 + 0.7 * torch.rand(count, 1, 3, generator=generator)
        return CloudSet(sphere * radii, F.normalize(sphere / radii, dim=-1))

    # With this kind, the targets follow every turn, mirror and stretch of the points.
    return Splits(ellipsoids(train_size, 0), ellipsoids(test_size, 1), target_kind="normals")


class NormalEstimation(Regression):
    """A normal and its opposite are equally right."""

    monitor, monitor_mode = "val/angle", "min"

    def objective(self, prediction, batch):
        return 1 - F.cosine_similarity(prediction, batch.labels, dim=-1).abs().mean()

    def measure(self, prediction, batch):
        cosines = F.cosine_similarity(prediction, batch.labels, dim=-1).abs().clamp(max=1)
        return {"angle": cosines.acos().rad2deg().mean(dim=1)}
