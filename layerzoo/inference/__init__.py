"""Running a checkpoint on new files."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from layerzoo.inference.predictor import Classified, Predictor, Segmented

__all__ = ["Classified", "Predictor", "Segmented"]


def __getattr__(name: str) -> Any:
    # On first use, so that the process that only writes results starts without torch.
    if name not in __all__:
        raise AttributeError(f"module 'layerzoo.inference' has no attribute {name!r}")
    return getattr(importlib.import_module("layerzoo.inference.predictor"), name)
