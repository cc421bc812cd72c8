"""From the `data` section of a config to checked splits."""

import dataclasses
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from layerzoo.checkpoint import plain
from layerzoo.checkpoint.components import Spec, Trust, factory, locate
from layerzoo.checkpoint.options import check_options, named_parameters
from layerzoo.data.augment import Augmentation, Axis
from layerzoo.data.holdout import hold_out
from layerzoo.data.sets import Batch, CloudSet, Samples, Splits, as_batch, check_values
from layerzoo.errors import UserError


@dataclass(frozen=True)
class DataSettings:
    """The keys that every data source has."""

    batch_size: int
    num_points: int
    up_axis: Axis
    val_fraction: float
    split_seed: int
    num_workers: int
    augment: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, spec: Spec) -> "DataSettings":
        values = {key: spec[key] for key in named_parameters(cls) if key in spec}
        check_options("data", cls, values)
        return cls(**values)

    def __post_init__(self) -> None:
        least = {"batch_size": 1, "num_points": 1, "split_seed": 0, "num_workers": 0}
        for key, limit in least.items():
            if getattr(self, key) < limit:
                raise UserError(f"data.{key} must be {limit} or more, got {getattr(self, key)}.")
        if not 0 <= self.val_fraction < 1:
            raise UserError(f"data.val_fraction must be in [0, 1), got {self.val_fraction}.")
        self.augmentation()

    def augmentation(self) -> Augmentation:
        check_options("data.augment", Augmentation, self.augment, supplied=["up_axis"])
        return Augmentation(self.up_axis, **self.augment)


def load_splits(
    spec: Spec,
    *,
    preprocessing: dict[str, Any] | None = None,
    test_only: bool = False,
    trust: Trust = None,
) -> Splits:
    """Call the data source. `preprocessing` is a checkpoint's, where there is one."""
    settings = DataSettings.of(spec)
    common = dataclasses.asdict(settings)
    offered = {**common, "preprocessing": preprocessing, "test_only": test_only}
    splits = factory("data", spec, offered=offered, also=common, trust=trust)()
    if not isinstance(splits, Splits):
        raise UserError(
            f"{spec['_target_']} must return a layerzoo.data.Splits, got {type(splits).__name__}."
        )
    names = [str(name) for name in splits.class_names]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise UserError(f"The data has two classes named {repeated[0]}. Rename or merge them.")
    if not test_only and not isinstance(splits.train, Samples):
        raise UserError(
            "The training set must be a layerzoo.data.CloudSet or StreamedSet, got "
            f"{type(splits.train).__name__}."
        )
    for part, samples in (("training", splits.train), ("test", splits.test), ("val", splits.val)):
        if samples is not None and len(samples) == 0:
            raise UserError(f"The {part} set is empty. Check data.root.")
        if isinstance(samples, CloudSet):
            check_values(samples.clouds, len(names), f"The {part} set")

    train, val = splits.train, splits.val
    splits_itself = "val_fraction" in named_parameters(locate("data", spec, trust))
    if settings.val_fraction and val is None and train is not None and not splits_itself:
        train, val = hold_out(train, settings.val_fraction, settings.split_seed)
    counts = splits.class_counts
    if counts is None and isinstance(train, CloudSet):
        labels = train.clouds.labels
        counts = torch.bincount(labels[labels >= 0], minlength=len(names)).tolist()
    shared = {"num_points": settings.num_points, "up_axis": settings.up_axis}
    prepared = plain({**shared, **splits.preprocessing})
    return Splits(train, splits.test, names, val, splits.task, prepared, counts)


def first_cloud(samples: Samples) -> Batch:
    if isinstance(samples, CloudSet):
        return samples.clouds.rows(slice(1))
    sample = samples.sample(0, np.random.default_rng(0))
    return as_batch(*(np.asarray(part)[None] for part in sample if part is not None))


def with_classes(splits: Splits, class_names: list[str]) -> Splits:
    """Renumber the test labels to match a trained model's classes, by name."""
    if splits.class_names == class_names:
        return splits
    unknown = [name for name in splits.class_names if name not in class_names]
    if unknown or not isinstance(splits.test, CloudSet):
        raise UserError(
            f"The data's classes ({', '.join(unknown or splits.class_names)}) are not the model's "
            f"({', '.join(class_names)}). To train it on them, use init_from=CHECKPOINT."
        )
    points, labels, features = splits.test.clouds
    numbers = torch.tensor([class_names.index(name) for name in splits.class_names])
    labels = torch.where(labels < 0, labels, numbers[labels.clamp(min=0)])
    test = CloudSet(points, labels, features)
    return dataclasses.replace(splits, test=test, class_names=class_names)
