"""Scenes as the trainer takes them: random crops to train on, whole scenes to evaluate."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from layerzoo.data.scenes.cache import CachedScene, Labels
from layerzoo.data.scenes.classes import class_indices
from layerzoo.data.scenes.familiarity import with_color_depth
from layerzoo.data.scenes.grid import CROP_CELLS
from layerzoo.data.scenes.pieces import voxel_probabilities
from layerzoo.data.scenes.preprocessing import Preprocessing
from layerzoo.data.scenes.scene import Scene
from layerzoo.data.sets import IGNORE, StreamedSet

_POINTS_AT_ONCE = 2**20


class Crops(StreamedSet):
    """Squares around random labelled points, with rare classes drawn more often than they occur."""

    def __init__(
        self,
        scenes: list[CachedScene],
        preprocessing: Preprocessing,
        count: int,
        point_dropout: float,
        feature_noise: float,
    ) -> None:
        self._scenes, self._preprocessing, self._count = scenes, preprocessing, count
        self._point_dropout, self._feature_noise = point_dropout, feature_noise

        # A run is the voxels of one code in one scene: (scene, start in voxels_by_code, length).
        runs, labels = [], []
        for number, scene in enumerate(scenes):
            starts = np.cumsum([0, *scene.code_counts])
            for run, label in enumerate(
                class_indices(np.array(scene.codes, np.int64), preprocessing.classes)
            ):
                if label != IGNORE:
                    runs.append((number, starts[run], scene.code_counts[run]))
                    labels.append(label)
        self._runs = np.array(runs, dtype=np.int64).reshape(-1, 3)
        classes, lengths = np.array(labels, dtype=np.int64), self._runs[:, 2]
        self.class_counts = np.bincount(classes, lengths, len(preprocessing.classes)).astype(int)
        self._odds = np.cumsum(lengths / np.sqrt(self.class_counts[classes]))

    def __len__(self) -> int:
        return self._count

    def sample(self, index: int, rng: np.random.Generator) -> tuple[np.ndarray | None, ...]:
        number, start, length = self._runs[self._odds.searchsorted(rng.random() * self._odds[-1])]
        scene, labels = self._scenes[number].open()
        anchor = int(labels.voxels_by_code[start + rng.integers(length)])
        shift = torch.from_numpy(rng.integers(CROP_CELLS, size=2))
        corner = scene.plan.fit(scene.plan.cells(anchor) - shift)

        size = self._preprocessing.num_points
        members = rng.permutation(scene.plan.square(corner).numpy())
        members = members[:size]
        members = members[: max(1, round(len(members) * (1 - self._point_dropout * rng.random())))]
        if anchor not in members:
            members[0] = anchor  # Where labels are sparse, a crop could otherwise have none.
        chosen = np.resize(members, size)

        inputs = self._preprocessing.model_input(scene, torch.from_numpy(chosen))
        points, features = (tensor.numpy() for tensor in inputs)
        fields = len(self._preprocessing.layout.features)
        features[:, :fields] += rng.normal(0, self._feature_noise, fields).astype(np.float32)
        target = class_indices(labels.voxel_codes[chosen], self._preprocessing.classes)
        target[len(members) :] = IGNORE  # the repeats that fill the crop up
        return points, target, features if features.shape[1] else None


@dataclass(frozen=True)
class WholeScene:
    scene: Scene
    labels: Labels
    preprocessing: Preprocessing

    def predictions(
        self, model: Callable[..., Tensor], device: torch.device
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Points (1, n, 3), logits and labels of the tile's labelled points, in parts."""
        scene = self.scene.to(device)
        probabilities = voxel_probabilities(model, scene, self.preprocessing)
        logits = probabilities.clamp_(min=torch.finfo(torch.float32).tiny).log_()
        classes = class_indices(self.labels.record_codes, self.preprocessing.classes)
        counts = np.where(classes == IGNORE, 0, self.labels.record_counts)
        truth, ends = (torch.from_numpy(a).to(device) for a in (classes, counts.cumsum()))
        total = int(counts.sum())
        for start in range(0, total, _POINTS_AT_ONCE):
            rows = torch.arange(start, min(start + _POINTS_AT_ONCE, total), device=device)
            records = torch.searchsorted(ends, rows, right=True)[None]
            voxels = scene.voxel_of_record[records]
            yield scene.points[voxels].float(), logits[voxels], truth[records]


class WholeScenes(Sequence[WholeScene]):
    def __init__(self, scenes: list[CachedScene], preprocessing: Preprocessing) -> None:
        self._scenes, self._preprocessing = scenes, preprocessing

    def __len__(self) -> int:
        return len(self._scenes)

    def __getitem__(self, index: int) -> WholeScene:  # type: ignore[override]
        scene = self._scenes[index]
        return WholeScene(*scene.open(), with_color_depth(self._preprocessing, scene.ranges)[0])
