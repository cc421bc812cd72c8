"""Builds a wheel that holds the compiled libraries, so that installing it needs no compiler."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from layerzoo.native import prebuilt
from layerzoo.native.errors import BuildError
from layerzoo.native.recipe import Recipe
from layerzoo.native.sources import CSRC

# Machine code for each GPU generation from Turing on, and PTX for those to come.
ARCHITECTURES = "7.5;8.0;9.0;10.0;12.0+PTX"


def build_wheel(recipes: Sequence[Recipe], folder: Path) -> Path:
    checkout = CSRC.parent
    if not (checkout / "pyproject.toml").is_file():
        raise BuildError("a wheel is built from a clone: run `pip install -e .` there first")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        libraries = Path(scratch, "libraries")
        prebuilt.export(recipes, libraries)
        result = subprocess.run(
            [sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", scratch, str(checkout)],
            env=os.environ | {"LAYERZOO_WHEEL_LIBRARIES": str(libraries)},
            capture_output=True,
            text=True,
        )
        if result.returncode:
            raise BuildError(f"pip could not pack the wheel:\n{result.stdout}{result.stderr}")
        (wheel,) = Path(scratch).glob("*.whl")
        return Path(shutil.copy(wheel, folder))
