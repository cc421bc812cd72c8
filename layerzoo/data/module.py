"""Splits as a LightningDataModule."""

import functools
import os
from collections.abc import Callable, Sequence, Sized
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import IterableDataset

from layerzoo.data.augment import Augmentation
from layerzoo.data.batches import AnyBatch, Batch, check_values, collate
from layerzoo.data.loaders import (
    BatchTransform,
    EvaluationBatches,
    Feed,
    IteratedBatches,
    TrainingBatches,
)
from layerzoo.data.sets import CloudSet, Samples, Splits, StreamedSet, as_samples
from layerzoo.data.transforms import Axis, Geometry, LinearTransform, Transform, multiply
from layerzoo.errors import UserError, suggest


class CloudDataModule(LightningDataModule):
    """Batches of `splits` on the trainer's device, for any number of ranks.

    Order and augmentation follow from the seed and the epoch, so a resumed run repeats an unbroken
    one. Evaluation sees each sample once. `predict` runs over the test set.

    Args:
        batch_size: per device. An epoch's last, partial batch is dropped.
        transforms: applied to training batches on the device, as `transform(batch, generator)`.
        vector_fields: triples of features, by name or column, that turn with the points as normals
            do; and "labels", if the labels are such directions.
        votes: passes that the test averages: a plain one, and others that are mirrored, turned and
            scaled by `transforms`.
        packed: gives `PackedBatch`es, whose clouds may differ in size.
        num_workers: processes that make the samples of any set but a `CloudSet`.
        seed: by default that of `lightning.seed_everything`, or 0.
    """

    def __init__(
        self,
        splits: Splits,
        batch_size: int = 32,
        *,
        transforms: Sequence[BatchTransform] = (),
        vector_fields: Sequence[Sequence[str | int] | str] = (),
        up_axis: Axis = "z",
        votes: int = 1,
        packed: bool = False,
        num_workers: int = 0,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(splits, Splits):
            raise TypeError(f"splits must be a layerzoo.data.Splits, got {type(splits).__name__}")
        if min(batch_size, votes) < 1:
            raise UserError(f"batch_size and votes must be 1 or more, got {batch_size}, {votes}.")
        self.splits, self.class_names = splits, [str(name) for name in splits.class_names]
        self.batch_size, self.packed, self.num_workers = batch_size, packed, num_workers
        self.seed = int(os.environ.get("PL_GLOBAL_SEED", 0)) if seed is None else seed
        self._sets = {part: as_samples(getattr(splits, part)) for part in ("train", "val", "test")}
        for part, samples in self._sets.items():
            name = "training" if part == "train" else part
            if isinstance(samples, Sized) and len(samples) == 0:
                raise UserError(f"The {name} set is empty. Check data.root.")
            if isinstance(samples, CloudSet):
                check_values(samples.clouds, len(self.class_names), f"The {name} set")
        self.transforms = [
            step
            for given in transforms
            for step in (given.steps() if isinstance(given, Augmentation) else [given])
        ]
        self._geometry = functools.partial(self._geometry_for, up_axis, vector_fields)
        self.geometry = self._geometry(splits.task)
        self.test_views = [self._view(number) for number in range(1, votes)]
        self._workers = ExitStack()

    @property
    def preprocessing(self) -> dict[str, Any]:
        """What inference needs to prepare a new cloud; empty if the splits don't say."""
        if not self.splits.preprocessing:
            return {}
        known: dict[str, Any] = {"up_axis": self.geometry.up_axis}
        if isinstance(self._sets["test"], CloudSet):
            known["num_points"] = self._sets["test"].clouds.points.shape[1]
        return known | self.splits.preprocessing

    def example(self) -> Batch | None:
        """The first cloud, as it is before the transforms. None if there are only whole scenes."""
        for samples in self._sets.values():
            if isinstance(samples, CloudSet):
                return samples.clouds.rows(slice(1))
            if isinstance(samples, StreamedSet | IterableDataset):
                rng = np.random.default_rng(0)
                clouds = [samples.sample(0, rng)] if isinstance(samples, StreamedSet) else samples
                return collate([next(iter(clouds))], len(self.class_names))  # type: ignore[return-value]
        return None

    def setup(self, stage: str) -> None:
        # Lightning can't cast a scene, and a half type would move its points by whole voxels.
        precision = self.trainer and self.trainer.precision
        casts_inputs = precision in ("16-true", "bf16-true", "64-true")
        if casts_inputs and any(map(_holds_whole_scenes, self._sets.values())):
            raise UserError(
                f"trainer.precision={precision} can't be used with whole scenes, which are scored "
                "in float32. Use 32-true, or bf16-mixed."
            )
        kind = getattr(self.trainer and self.trainer.lightning_module, "kind", None)
        if kind == "reconstruction":  # whose target clouds must follow the transforms
            self.geometry = self._geometry(kind)

    def train_dataloader(self) -> Any:
        samples = self._sets["train"]
        trainer: Any = self.trainer
        if not isinstance(samples, Samples | IterableDataset):
            found = type(self.splits.train).__name__
            raise UserError(f"The training set must be a Dataset of clouds, got {found}.")

        def epoch() -> int:
            return 0 if trainer is None or trainer.overfit_batches else trainer.current_epoch

        if isinstance(samples, IterableDataset):
            return IteratedBatches(samples, self._feed(), (self._transform, self.seed, epoch))
        return TrainingBatches(samples, self._feed(), self._transform, self.seed, epoch)

    def val_dataloader(self) -> Any:
        return self._evaluation_batches("val")

    def test_dataloader(self) -> Any:
        return self._evaluation_batches("test")

    def predict_dataloader(self) -> Any:
        return self._evaluation_batches("test")

    def transfer_batch_to_device(self, batch: Any, *_: Any, **__: Any) -> Any:
        return batch  # the loaders deliver to the device

    def teardown(self, *_: Any, **__: Any) -> None:
        self._workers.close()

    on_exception = teardown

    def _evaluation_batches(self, part: str) -> Any:
        samples = self._sets[part]
        if isinstance(samples, IterableDataset):
            return IteratedBatches(samples, self._feed())
        return [] if samples is None else EvaluationBatches(samples, self._feed())

    def _feed(self) -> Feed:
        trainer = self.trainer
        return Feed(
            trainer.strategy.root_device if trainer else torch.device("cpu"),
            self.batch_size,
            len(self.class_names),
            self._workers,
            self.num_workers,
            *((trainer.global_rank, trainer.world_size) if trainer else (0, 1)),
            packed=self.packed,
            joins_batches=all(isinstance(step, Transform) for step in self.transforms),
            takes_none=getattr(trainer and trainer.lightning_module, "takes_none", False),
        )

    def _transform(self, batch: AnyBatch, generator: torch.Generator) -> AnyBatch:
        for step in self.transforms:
            more = (self.geometry,) if isinstance(step, Transform) else ()
            batch = step(batch, generator, *more)
        return batch

    def _view(self, number: int) -> Callable[[AnyBatch], AnyBatch]:
        """The same for every cloud, so that votes depend neither on batches nor on ranks."""
        steps = [step for step in self.transforms if isinstance(step, LinearTransform)]
        if not steps:
            raise UserError("votes needs an augmentation that mirrors, turns or scales the clouds.")
        generator, matrix = torch.Generator().manual_seed(number), torch.eye(3)[None]
        for step in steps:
            matrix = step.draw(1, generator, self.geometry.up_axis) @ matrix
        inputs = Geometry(self.geometry.up_axis, self.geometry.vector_columns)
        return functools.partial(_viewed, matrix, inputs)

    def _geometry_for(self, up_axis: Axis, vector_fields: Sequence[Any], task: str) -> Geometry:
        splits, kind = self.splits, self.splits.target_kind
        triples = [field for field in vector_fields if field != "labels"]
        if len(triples) < len(vector_fields):
            kind = kind or "normals"
        needed = vector_fields or kind or task == "reconstruction"
        example = self.example() if needed else None
        names = list(splits.feature_names or splits.preprocessing.get("features", ()))
        if example is None:  # only whole scenes, whose votes turn their features too
            return Geometry(up_axis, [_columns(triple, names, len(names)) for triple in triples])
        in_space = example.labels.is_floating_point() and example.labels.shape[1:][-1:] == (3,)
        kind = kind or ("points" if in_space and task == "reconstruction" else "values")
        if kind != "values" and not in_space:
            shape = tuple(example.labels.shape[1:])
            raise UserError(f"Labels that are {kind} must be floats (..., 3), got shape {shape}.")
        width = 0 if example.features is None else example.features.shape[2]
        return Geometry(up_axis, [_columns(triple, names, width) for triple in triples], kind)


def _holds_whole_scenes(samples: Any) -> bool:
    return isinstance(samples, Sequence) and hasattr(samples[0], "predictions")


def _viewed(matrix: torch.Tensor, geometry: Geometry, batch: AnyBatch) -> AnyBatch:
    return multiply(batch, matrix.to(batch.points).expand(batch.num_clouds, 3, 3), geometry)


def _columns(triple: Any, names: list[str], width: int) -> list[int]:
    if not isinstance(triple, list | tuple) or len(set(map(str, triple))) != 3 or len(triple) != 3:
        raise UserError(
            f"vector_fields takes triples of features, as in [[nx,ny,nz]], or labels; got {triple}."
        )
    for field in triple:
        if field not in names and field not in range(width):
            hint = suggest(str(field), names) if names else "They have no names; give columns."
            raise UserError(f"vector_fields: {field} is none of the {width} features. {hint}")
    return [names.index(field) if field in names else field for field in triple]
