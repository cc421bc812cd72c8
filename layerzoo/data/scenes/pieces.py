"""Runs a model over a scene of any size, in overlapping pieces shaped like its training crops."""

from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from layerzoo.data.scenes.grid import CROP_CELLS
from layerzoo.data.scenes.preprocessing import Preprocessing
from layerzoo.data.scenes.scene import Scene

Progress = Callable[[int, int], None]

# Points in one call of the model: enough to fill a GPU, and few enough for a CPU's caches.
_BATCH_POINTS = {"cuda": 2**19, "cpu": 2**14}


@torch.no_grad()
def voxel_probabilities(
    model: Callable[..., Tensor],
    scene: Scene,
    preprocessing: Preprocessing,
    device: torch.device,
    progress: Progress | None = None,
) -> Tensor:
    """The probability of each class in each of the scene's voxels, (V, classes) on the device.

    `progress(done, total)` is called as the pieces go by.
    """
    votes = torch.zeros(len(scene.points), len(preprocessing.classes), device=device)
    batch_points = _BATCH_POINTS.get(device.type, _BATCH_POINTS["cpu"])
    pieces = _pieces(scene, preprocessing, progress)
    while batch := list(islice(pieces, max(1, batch_points // preprocessing.num_points))):
        index, weight, points, features = (
            torch.from_numpy(np.stack(arrays)).to(device) for arrays in zip(*batch, strict=True)
        )
        logits = model(points, features) if features.shape[-1] else model(points)
        weighted = logits.float().softmax(dim=-1) * weight[..., None]
        votes.index_add_(0, index.flatten(), weighted.flatten(0, 1))
    return votes.div_(votes.sum(dim=-1, keepdim=True))


def _pieces(
    scene: Scene, preprocessing: Preprocessing, progress: Progress | None
) -> Iterator[tuple[np.ndarray, ...]]:
    """Index, weight, points and features of pieces of `num_points` that leave no point out."""
    size = preprocessing.num_points
    random = np.random.default_rng(0)
    corners = scene.plan.cover()
    for done, corner in enumerate(corners, start=1):
        members = random.permutation(scene.plan.square(corner))
        # A dense square takes several pieces; the last one is filled up with repeats.
        for start in range(0, len(members), size):
            index = members.take(np.arange(start, start + size), mode="wrap")
            # A point near the edge lacks context, so its vote counts for little.
            cells = (scene.plan.cells(index) - corner).astype(np.float32)
            nearness = 1 - abs(cells * 2 + 1 - CROP_CELLS) / CROP_CELLS
            weight = nearness[:, 0] * nearness[:, 1]
            weight[len(members) - start :] = 0
            yield index, weight, *preprocessing.model_input(scene, index)
        if progress:
            progress(done, len(corners))
