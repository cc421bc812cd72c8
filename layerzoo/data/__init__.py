"""Data sources, sets, batches and transforms, and a LightningDataModule over them."""

import importlib
from typing import TYPE_CHECKING, Any

from layerzoo.data.augment import Augmentation
from layerzoo.data.batches import IGNORE, Batch, PackedBatch
from layerzoo.data.sets import CloudSet, Splits, StreamedSet
from layerzoo.data.transforms import (
    Jitter,
    LinearTransform,
    Mirror,
    Rotate,
    Scale,
    Shift,
    Shuffle,
    Tilt,
)

if TYPE_CHECKING:
    from layerzoo.data.folder import load_folder
    from layerzoo.data.modelnet40 import load_modelnet40
    from layerzoo.data.module import CloudDataModule
    from layerzoo.data.scenes import load_scenes
    from layerzoo.data.shapes import load_shapes

__all__ = [
    "IGNORE",
    "Augmentation",
    "Batch",
    "CloudDataModule",
    "CloudSet",
    "Jitter",
    "LinearTransform",
    "Mirror",
    "PackedBatch",
    "Rotate",
    "Scale",
    "Shift",
    "Shuffle",
    "Splits",
    "StreamedSet",
    "Tilt",
    "load_folder",
    "load_modelnet40",
    "load_scenes",
    "load_shapes",
]

# Imported when used: they bring in Lightning, or the readers of files.
_HOMES = {
    "CloudDataModule": "module",
    "load_folder": "folder",
    "load_modelnet40": "modelnet40",
    "load_scenes": "scenes",
    "load_shapes": "shapes",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
