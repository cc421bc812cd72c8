"""Chooses between native code and the reference, and loads a library on its first use."""

import os
import threading
import warnings
from pathlib import Path

import torch

from layerzoo.native import prebuilt, variants
from layerzoo.native.build import build, cached_path, open_library
from layerzoo.native.errors import BuildError, Unavailable
from layerzoo.native.recipe import Recipe, make_recipe
from layerzoo.native.sources import current_name, library_names
from layerzoo.native.targets import cuda_target, device_architectures, runnable_cpu_targets
from layerzoo.native.toolchain import find_cxx, find_ninja, find_nvcc

MODES = ("auto", "native", "reference")

_lock = threading.Lock()
_is_native: dict[tuple[str, str], bool] = {}
_warned: set[str] = set()


def mode() -> str:
    chosen = os.environ.get("LAYERZOO_BACKEND") or "auto"
    if chosen not in MODES:
        raise BuildError(f"LAYERZOO_BACKEND must be one of {', '.join(MODES)}, got {chosen!r}")
    return chosen


def load(library: str, device: torch.device | str) -> bool:
    """Registers the library's kernels for the device, building it if need be.

    Returns False where the reference is to run instead.
    """
    library, device_type = current_name(library), torch.device(device).type
    if (library, device_type) not in _is_native:
        with _lock:
            if (library, device_type) not in _is_native:
                _is_native[library, device_type] = _load(library, device_type)
    return _is_native[library, device_type]


def backend(device: torch.device | str) -> str:
    """What runs the ops on this device: "cuda", "cpu" or "reference". Builds nothing."""
    device_type = torch.device(device).type
    used = [is_native for (_, kind), is_native in _is_native.items() if kind == device_type]
    if used:
        return device_type if all(used) else "reference"
    if not _wants_native(device_type):
        return "reference"
    try:
        locate(library_names()[0], device_type)
    except Unavailable:
        return "reference"
    return device_type


def locate(library: str, device_type: str) -> Path | Recipe:
    """A prebuilt library that runs here, or else the recipe for one."""
    if device_type == "cuda" and torch.version.hip:
        raise Unavailable("the GPU kernels need an NVIDIA card; this torch is built for ROCm")
    if found := prebuilt.find(library, device_type):
        return found
    try:
        return _recipe_for_this_machine(library, device_type)
    except Unavailable as error:
        if prebuilt.folders():
            raise Unavailable(
                f"{prebuilt.why_not_found(library, device_type)}, and {error}"
            ) from None
        raise


def _recipe_for_this_machine(library: str, device_type: str) -> Recipe:
    find_cxx()
    find_ninja()
    if device_type == "cpu":
        return make_recipe(library, runnable_cpu_targets()[0])
    nvcc = find_nvcc()
    target = cuda_target(nvcc.release, nvcc.architectures)
    for architecture in device_architectures():
        if not target.runs_on(architecture):
            raise Unavailable(
                f"a build for {target.tag} would not run on this machine's sm_{architecture}; "
                "unset TORCH_CUDA_ARCH_LIST, or hide that GPU with CUDA_VISIBLE_DEVICES"
            )
    return make_recipe(library, target, nvcc)


def _wants_native(device_type: str) -> bool:
    return mode() != "reference" and device_type in ("cpu", "cuda")


def _load(library: str, device_type: str) -> bool:
    if not _wants_native(device_type):
        return False
    try:
        found = locate(library, device_type)
    except Unavailable as error:
        if mode() == "native":
            raise
        if device_type not in _warned:
            _warned.add(device_type)
            warnings.warn(
                f"layerzoo runs its slow reference code on {device_type}: {error}. "
                "`layerzoo doctor` tells more; LAYERZOO_BACKEND=reference silences this.",
                RuntimeWarning,
                stacklevel=1,
            )
        return False
    if isinstance(found, Path):
        open_library(found)
    elif variants.kernels_of(found) and not cached_path(found).exists():
        variants.supply(open_library(build([variants.core_of(found)])[0]), found)
    else:
        open_library(build([found])[0])
    return True
