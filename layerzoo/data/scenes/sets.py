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
from layerzoo.data.scenes.settings import SceneSettings
from layerzoo.data.sets import IGNORE, StreamedSet

_POINTS_AT_ONCE = 2**20


class Crops(StreamedSet):
    """Squares around random labelled points, with rare classes drawn more often than they occur."""

    def __init__(
        self, scenes: list[CachedScene], preprocessing: Preprocessing, settings: SceneSettings
    ) -> None:
        self._scenes, self._preprocessing, self._settings = scenes, preprocessing, settings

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
        return self._settings.samples_per_epoch

    def sample(self, index: int, rng: np.random.Generator) -> tuple[np.ndarray | None, ...]:
        number, start, length = self._runs[self._odds.searchsorted(rng.random() * self._odds[-1])]
        scene, labels = self._scenes[number].open()
        anchor = int(labels.voxels_by_code[start + rng.integers(length)])
        shift = torch.from_numpy(rng.integers(CROP_CELLS, size=2))
        square = scene.plan.square(scene.plan.fit(scene.plan.cells(anchor) - shift)).numpy()
        chosen, distinct = self._choose(scene, square, anchor, rng)

        inputs = self._preprocessing.model_input(scene, torch.from_numpy(chosen))
        points, features = (tensor.numpy() for tensor in inputs)
        fields = len(self._preprocessing.layout.features)
        noise = rng.normal(0, self._settings.feature_noise, fields)
        features[:, :fields] += noise.astype(np.float32)
        target = class_indices(labels.voxel_codes[chosen], self._preprocessing.classes)
        target[distinct:] = IGNORE
        return points, target, features if features.shape[1] else None

    def _choose(
        self, scene: Scene, square: np.ndarray, anchor: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, int]:
        """The crop's rows, and how many come before the repeats that fill it up."""
        size = self._preprocessing.num_points
        members = rng.permutation(square)[:size]
        members = members[: max(1, round(len(members) * self._kept_share(rng)))]
        if anchor not in members:
            members[0] = anchor  # Where labels are sparse, a crop could otherwise have none.
        return np.resize(members, size), len(members)

    def _kept_share(self, rng: np.random.Generator) -> float:
        return 1 - self._settings.point_dropout * rng.random()


class PackedCrops(Crops):
    """Whole squares. One with too many points keeps the nearest, and so its density."""

    def _choose(
        self, scene: Scene, square: np.ndarray, anchor: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, int]:
        if self._settings.point_dropout:
            square = square[(rng.random(len(square)) < self._kept_share(rng)) | (square == anchor)]
        if len(square) > (most := self._settings.max_points):
            points = scene.points.numpy()
            distances = np.square(points[square] - points[anchor]).sum(axis=1)
            distances[square == anchor] = -1  # ahead of its duplicates
            square = np.sort(square[distances.argpartition(most)[:most]])
        return square, len(square)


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
