"""A checkpoint's model behind the preprocessing that it was trained with."""

import os
from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np
import torch

from layerzoo import io
from layerzoo.checkpoint import read_checkpoint
from layerzoo.data.files import about_file, note
from layerzoo.data.objects import sample_object
from layerzoo.data.scenes.pieces import Progress, voxel_probabilities
from layerzoo.data.scenes.preprocessing import Preprocessing
from layerzoo.data.scenes.scene import Scene, prepare_scene
from layerzoo.errors import UserError

_FEW_CROPS = 100
_SPARSE_SHARE = 0.02


@dataclass(frozen=True)
class Classified:
    """A classifier's answer for one object."""

    name: str
    confidence: float
    probabilities: dict[str, float]


@dataclass(frozen=True)
class Segmented:
    """A segmenter's answer: arrays (N,) in the order of the cloud's points.

    A point without finite coordinates has label -1, confidence 0, and the lowest code from 0 up
    that no class uses.
    """

    labels: np.ndarray
    """Indices into `Predictor.class_names`."""
    codes: np.ndarray
    """The first code that `data.classes` lists for each point's class."""
    confidence: np.ndarray


class Predictor:
    """Classifies or segments files and clouds with a checkpoint, or the best one of a run folder.

    `device` is by default the GPU if there is one. `trust` is as in `load_model`.

    Attributes:
        task: "classification" or "segmentation".
        class_names: in the order of the model's outputs.
        up_axis: "x", "y" or "z", as in the training files.
        label_field: the field that a segmenter was trained on, else None.
        class_codes: the code that a segmenter writes for each class, else None.
    """

    def __init__(
        self,
        checkpoint: str | os.PathLike[str],
        *,
        trust: Collection[str] = (),
        device: str | torch.device | None = None,
    ) -> None:
        stored = read_checkpoint(checkpoint)
        description = stored.description
        self.task, self.class_names = description.task, list(description.class_names)
        self.label_field: str | None = None
        self.class_codes: list[int] | None = None
        self._scenes: Preprocessing | None = None
        settings = description.preprocessing
        if self.task == "segmentation" and "label_field" in settings:
            self._scenes = Preprocessing.from_dict(settings)
            self.label_field = self._scenes.label_field
            self.class_codes = [codes[0] for codes in self._scenes.classes.values()]
        elif self.task not in ("classification", "segmentation"):
            raise UserError(
                f"{stored.path} was trained for {self.task}; only classifiers and segmenters "
                "predict labels. Run it through layerzoo.load_model."
            )
        elif (
            self.task == "segmentation"
            or settings.get("normalize") != "unit_sphere"
            or description.in_features
        ):
            raise UserError(
                f"{stored.path} was trained on a data source whose preprocessing layerzoo doesn't "
                "know. Prepare the input as that source does, and use layerzoo.load_model."
            )
        self._num_points, self.up_axis = settings["num_points"], settings["up_axis"]
        self.device = _usable_device(device)
        self.model = stored.model(trust).to(self.device)

    def __call__(
        self, source: str | os.PathLike[str] | io.PointCloud, *, progress: Progress | None = None
    ) -> Classified | Segmented:
        """A segmenter calls `progress(done, total)` as it goes through a scan's pieces."""
        if not isinstance(source, str | os.PathLike | io.PointCloud):
            raise TypeError(f"source must be a path or a PointCloud, got {type(source).__name__}")
        cloud = source if isinstance(source, io.PointCloud) else io.read(source)
        with nullcontext() if isinstance(source, io.PointCloud) else about_file(Path(source)):
            if self._scenes is None:
                return self._classify(cloud)
            return self._segment(cloud, self._scenes, progress)

    @torch.no_grad()
    def _classify(self, cloud: io.PointCloud) -> Classified:
        points = torch.from_numpy(sample_object(cloud, self._num_points)).to(self.device)
        values = self.model(points[None])[0].float().softmax(dim=-1)
        _require_finite(values)
        probabilities = dict(zip(self.class_names, values.tolist(), strict=True))
        name = self.class_names[int(values.argmax())]
        return Classified(name, probabilities[name], probabilities)

    def _segment(
        self, cloud: io.PointCloud, preprocessing: Preprocessing, progress: Progress | None
    ) -> Segmented:
        scene = prepare_scene(cloud, preprocessing.layout)[0]
        for name in preprocessing.unfamiliar_fields(scene):
            note(f"{name} is far outside its range in training, so labels may be poor")
        _note_if_sparse(scene, preprocessing)
        probabilities = voxel_probabilities(self.model, scene, preprocessing, self.device, progress)
        best, winner = probabilities.max(dim=-1)
        _require_finite(best)
        # A point without a position has voxel -1, and so gets the entry appended here.
        labels = np.append(winner.int().cpu().numpy(), np.int32(-1))[scene.voxel_of_point]
        confidence = np.append(best.cpu().numpy(), np.float32(0))[scene.voxel_of_point]
        used = {code for codes in preprocessing.classes.values() for code in codes}
        spare = next(code for code in count() if code not in used)
        codes = compact_codes([*(codes[0] for codes in preprocessing.classes.values()), spare])
        return Segmented(labels, codes[labels], confidence)


def compact_codes(codes: list[int]) -> np.ndarray:
    """The codes in the smallest of the integer types that file formats commonly have."""
    array = np.array(codes, dtype=np.int64)
    small = (array.astype(dtype) for dtype in (np.uint8, np.int32))
    return next((cast for cast in small if np.array_equal(cast, array)), array)


def _note_if_sparse(scene: Scene, preprocessing: Preprocessing) -> None:
    """Every crop costs the same however empty, so a scan in a smaller unit takes very long."""
    crops = len(scene.plan.cover())
    held = 4 * len(scene.points) / crops  # Crops overlap by half, so four hold each point.
    if crops > _FEW_CROPS and held < preprocessing.num_points * _SPARSE_SHARE:
        note(
            f"a crop of side {preprocessing.layout.crop_size:g} holds about {held:.0f} of this "
            f"scan's points where the model takes {preprocessing.num_points}, so labelling is slow "
            "and may be poor; check that the scan has the units of the training files"
        )


def _require_finite(probabilities: torch.Tensor) -> None:
    if not probabilities.isfinite().all():
        raise UserError("the model answers NaN for it; its training may have diverged")


def _usable_device(name: str | torch.device | None) -> torch.device:
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        probe = torch.zeros(1, device=name)
        probe.item()  # Some devices, such as meta, hold no values.
        return probe.device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0].split(". ")[0].rstrip(".")
        raise UserError(f"Can't use the device {name}: {reason}. Try cpu or cuda.") from error
