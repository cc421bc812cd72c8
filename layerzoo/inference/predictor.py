"""A checkpoint's model behind the preprocessing that it was trained with."""

import os
from collections.abc import Collection, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from layerzoo import io
from layerzoo.checkpoint import read_checkpoint
from layerzoo.data.files import about_file, note
from layerzoo.data.objects import sample_object
from layerzoo.data.scenes.chunks import even_chunks, file_chunks
from layerzoo.data.scenes.pieces import Progress, logits_of
from layerzoo.data.scenes.preprocessing import Preprocessing
from layerzoo.data.scenes.shelf import Shelf
from layerzoo.errors import UserError
from layerzoo.inference.labelling import Segmenter, plain_input, require_finite

Array = np.ndarray | Tensor

_USUAL_POINTS = 1024


@dataclass(frozen=True)
class Classified:
    """A classifier's answer for one object."""

    name: str
    confidence: float
    probabilities: dict[str, float]


@dataclass(frozen=True)
class Segmented:
    """A segmenter's answer: arrays (N,) in the order of the cloud's points.

    A point without a position has label -1, confidence 0, and the lowest code from 0 up that no
    class uses.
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
        feature_names: the fields that the model sees, in the order of an array's columns.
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
        settings, scenes = description.preprocessing, None
        self.feature_names = [f"feature_{i}" for i in range(description.in_features)]
        if self.task not in ("classification", "segmentation"):
            task = "a task of your own" if self.task == "custom" else self.task
            raise UserError(
                f"{stored.path} was trained for {task}; only classifiers and segmenters "
                "predict labels. Run it through layerzoo.load_model."
            )
        if self.task == "segmentation" and "label_field" in settings:
            scenes = Preprocessing.from_dict(settings)
            self.feature_names = list(scenes.layout.features)
        elif settings and (
            self.task == "segmentation"
            or settings.get("normalize") != "unit_sphere"
            or description.in_features
        ):
            raise UserError(
                f"{stored.path} was trained on a data source whose preprocessing layerzoo doesn't "
                "know. Prepare the input as that source does, and use layerzoo.load_model."
            )
        self._num_points = settings.get("num_points", _USUAL_POINTS) if settings else None
        self.up_axis = settings.get("up_axis", "z")
        self.device = usable_device(device)
        self.model = stored.model(trust).to(self.device)
        if not settings:
            note(f"{stored.path} has no preprocessing, so the model gets the points as they are")

        self.label_field: str | None = None
        self.class_codes: list[int] | None = None
        self._scenes = scenes
        if self.task == "segmentation":
            self.label_field = scenes.label_field if scenes else "label"
            self.class_codes = segmenter_of(self).codes()[:-1].tolist()

    def __call__(
        self,
        source: str | os.PathLike[str] | io.PointCloud | Array,
        features: Array | Mapping[str, Array] | None = None,
        *,
        progress: Progress | None = None,
    ) -> Classified | Segmented:
        """The answer for one cloud, in NumPy arrays wherever the input lies.

        Args:
            source: a file, a cloud, or an array or tensor of points (N, 3) in the units of the
                training files. It may also be (N, 3 + C), with the features after the coordinates.
            features: with points (N, 3): (N, C) in the order of `feature_names`, or an array (N,)
                for each name. They are values as a file holds them, not standardised.
            progress: a segmenter calls `progress(done, total)` as it goes through a scan.
        """
        if isinstance(source, Array):
            source = _as_cloud(source, features, self.feature_names)
        elif not isinstance(source, str | os.PathLike | io.PointCloud):
            raise TypeError(
                "source must be a path, a PointCloud, an array or a tensor, "
                f"got {type(source).__name__}"
            )
        elif features is not None:
            raise TypeError("features go with an array of points; a file or a cloud has its own")
        if isinstance(source, io.PointCloud):
            if self.task == "classification":
                return self._classify(source)
            return self._segment(even_chunks([source]), progress)
        with about_file(path := Path(source)):
            if self.task == "classification":
                return self._classify(io.read(path))
            return self._segment(file_chunks(path, self.feature_names), progress)

    @torch.no_grad()
    def _classify(self, cloud: io.PointCloud) -> Classified:
        if self._num_points is None:
            inputs = plain_input([cloud], self.feature_names, self.device)[1]
        else:
            inputs = [
                torch.from_numpy(sample_object(cloud, self._num_points)[None]).to(self.device)
            ]
        values = logits_of(self.model(*inputs))[0].float().softmax(dim=-1)
        require_finite(values)
        probabilities = dict(zip(self.class_names, values.tolist(), strict=True))
        name = self.class_names[int(values.argmax())]
        return Classified(name, probabilities[name], probabilities)

    def _segment(self, clouds: Iterable[io.PointCloud], progress: Progress | None) -> Segmented:
        segmenter = segmenter_of(self)
        with closing(Shelf()) as shelf:
            labelling, start = segmenter.read(clouds, shelf), 0
            labels = np.empty(labelling.size, np.int32)
            confidence = np.empty(labelling.size, np.float32)
            for chunk in labelling.run(note, progress or (lambda done, total: None)):
                answers = labelling.answers(chunk)
                rows = slice(start, start + len(answers[0]))
                (labels[rows], confidence[rows]), start = answers, rows.stop
        return Segmented(labels, segmenter.codes()[labels], confidence)


def segmenter_of(predictor: Predictor) -> Segmenter:
    scenes, numbers = predictor._scenes, range(len(predictor.class_names))
    classes = list(scenes.classes.values()) if scenes else [[number] for number in numbers]
    return Segmenter(predictor.model, predictor.device, scenes, predictor.feature_names, classes)


def usable_device(name: str | torch.device | None) -> torch.device:
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        probe = torch.zeros(1, device=name)
        probe.item()  # Some devices, such as meta, hold no values.
        return probe.device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0].split(". ")[0].rstrip(".")
        raise UserError(f"Can't use the device {name}: {reason}. Try cpu or cuda.") from error


def _as_cloud(
    points: Array, features: Array | Mapping[str, Array] | None, names: list[str]
) -> io.PointCloud:
    points, count = _as_numbers("points", points), len(names)
    if features is None and points.shape[1:] == (3 + count,):
        points, features = points[:, :3], points[:, 3:]
    if points.shape[1:] != (3,):
        wide = f", or (N, {3 + count}) with {', '.join(names)} after x, y and z" if names else ""
        raise ValueError(f"points must have shape (N, 3){wide}, got {points.shape}")
    if isinstance(features, Mapping):
        return io.PointCloud(points, {k: _as_numbers(k, v) for k, v in features.items()})
    table = None if features is None else _as_numbers("features", features)
    if table is not None and table.ndim == 1:
        table = table[:, None]
    if table is None or table.shape != (len(points), count):
        raise ValueError(
            f"features must have shape {(len(points), count)}, for {', '.join(names) or 'no field'}"
            f", got {None if table is None else table.shape}"
        )
    return io.PointCloud(points, dict(zip(names, table.T, strict=True)))


def _as_numbers(name: str, values: Array) -> np.ndarray:
    if isinstance(values, Tensor):
        # NumPy has no bfloat16.
        values = (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must be real numbers, got {array.dtype}")
    return array
