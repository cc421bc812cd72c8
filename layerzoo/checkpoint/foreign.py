"""Reads the tensors in another program's torch file, and runs none of the code that it names."""

import pickle
from pathlib import Path
from typing import Any

import torch


class _LeftOut:
    """Stands in for any object, such as a NumPy score or a scheduler beside the weights."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass


def read_foreign(path: Path) -> Any:
    """None for a file that torch didn't write, or can't read that way."""
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        # torch lets only a true dictionary receive items.
        stand_ins: list[Any] = [
            ((lambda *_: {}) if name == "collections.defaultdict" else _LeftOut, name)
            for name in names
        ]
        with torch.serialization.safe_globals(stand_ins):
            return torch.load(path, map_location="cpu", weights_only=True)
    except (OSError, ValueError, RuntimeError, pickle.UnpicklingError):
        return None
