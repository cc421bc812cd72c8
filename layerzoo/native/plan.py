"""Which libraries and targets a build ahead of time covers."""

import os
from collections.abc import Sequence

import torch

from layerzoo.native.errors import BuildError
from layerzoo.native.recipe import Recipe, make_recipe
from layerzoo.native.sources import current_name, library_names
from layerzoo.native.targets import CPU_LEVELS, CpuTarget, cuda_target, runnable_cpu_targets
from layerzoo.native.toolchain import find_nvcc


def recipes_for(
    libraries: Sequence[str] = (),
    *,
    device_type: str | None = None,
    architectures: str | None = None,
    cpu_level: str | None = None,
    portable: bool = False,
) -> list[Recipe]:
    """Without a device type: the CPU, and CUDA where a GPU is visible or an architecture named."""
    names = list(dict.fromkeys(map(current_name, libraries))) or library_names()
    names_gpu = architectures or os.environ.get("TORCH_CUDA_ARCH_LIST")
    recipes = []
    if device_type == "cuda" or (device_type is None and (names_gpu or torch.cuda.is_available())):
        nvcc = find_nvcc(for_this_machine=not portable)
        target = cuda_target(nvcc.release, nvcc.architectures, architectures)
        recipes += [make_recipe(name, target, nvcc) for name in names]
    if device_type != "cuda":
        for cpu in _cpu_targets(cpu_level, portable):
            recipes += [make_recipe(name, cpu) for name in names]
    return recipes


def _cpu_targets(level: str | None, portable: bool) -> list[CpuTarget]:
    if level is None:
        return list(map(CpuTarget, CPU_LEVELS)) if portable else runnable_cpu_targets()[:1]
    if level not in CPU_LEVELS:
        raise BuildError(f"this processor family has no {level}; use {', '.join(CPU_LEVELS)}")
    return [CpuTarget(level)]
