"""Exact, fast point-cloud layers for PyTorch."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from layerzoo.checkpoint import load_model, save_model
    from layerzoo.inference import Predictor

__version__ = "0.2.0"
__all__ = ["Predictor", "load_model", "save_model"]

_HOMES = {
    "Predictor": "layerzoo.inference",
    "load_model": "layerzoo.checkpoint",
    "save_model": "layerzoo.checkpoint",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'layerzoo' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
