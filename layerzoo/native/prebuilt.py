"""Libraries built elsewhere: in LAYERZOO_PREBUILT, or inside a binary wheel. Only ever read."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from layerzoo.native.build import build
from layerzoo.native.errors import BuildError
from layerzoo.native.recipe import Recipe, portable_prefix
from layerzoo.native.sources import units_of
from layerzoo.native.targets import (
    CudaTarget,
    device_architectures,
    driver_release,
    runnable_cpu_targets,
)

BUNDLED = Path(__file__).resolve().parents[1] / "prebuilt"


def export(recipes: Sequence[Recipe], folder: Path) -> list[Path]:
    """Builds the libraries and copies them into `folder` under their portable names."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / recipe.portable_name for recipe in recipes]
    for built, path in zip(build(recipes), paths, strict=True):
        partial = path.with_suffix(f".{os.getpid()}.part")
        shutil.copy(built, partial)
        partial.replace(path)
    return paths


def folders() -> list[Path]:
    found = [BUNDLED] if BUNDLED.is_dir() else []
    if chosen := os.environ.get("LAYERZOO_PREBUILT"):
        if not Path(chosen).is_dir():
            raise BuildError(f"LAYERZOO_PREBUILT names {chosen}, which is not a folder")
        found.insert(0, Path(chosen))
    return found


def built_from_these_sources(library: str, device_type: str) -> dict[str, Path]:
    """By target tag."""
    if not (searched := folders()):
        return {}
    prefix = portable_prefix(library, units_of(library, device_type))
    paths = [path for folder in reversed(searched) for path in folder.glob(f"{prefix}*.so")]
    return {path.stem.removeprefix(prefix): path for path in paths}


def find(library: str, device_type: str) -> Path | None:
    candidates = built_from_these_sources(library, device_type)
    if device_type == "cpu":
        runnable = [target.tag for target in runnable_cpu_targets()]
    else:
        runnable = [tag for tag in sorted(candidates) if _runs_here(CudaTarget.from_tag(tag))]
    return next((candidates[tag] for tag in runnable if tag in candidates), None)


def why_not_found(library: str, device_type: str) -> str:
    if tags := ", ".join(sorted(built_from_these_sources(library, device_type))):
        reason = f"the prebuilt libraries ({tags}) don't fit this machine"
        if device_type == "cuda":
            gpus = ", ".join(f"sm_{number}" for number in device_architectures())
            reason += f" ({gpus}, with a driver for CUDA {driver_release()})"
        return reason
    return f"no prebuilt {device_type} library matches this version of layerzoo"


def _runs_here(target: CudaTarget) -> bool:
    fits_driver = target.release <= (driver_release() or 0)
    return fits_driver and all(map(target.runs_on, device_architectures()))
