"""An AOTInductor package, with the libraries of its ops in a folder beside it.

Its metadata lists those libraries and the ops' schemas, for csrc/libtorch's layerzoo/package.h.
"""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from layerzoo.inference.export.inputs import Inputs
from layerzoo.inference.export.program import our_ops
from layerzoo.native import loader, prebuilt
from layerzoo.ops._registry import DEFINITIONS

NAME = "an AOTInductor package"
KERNELS = "layerzoo-kernels"  # File names in it follow their content, so packages can share it.


def write(program: ExportedProgram, inputs: Inputs, path: Path, metadata: dict[str, str]) -> None:
    ops = our_ops(program)
    device_type = torch.device(inputs.device).type
    libraries = sorted({DEFINITIONS[op].library for op in ops})
    files = [_copy_library(name, device_type, path.parent / KERNELS) for name in libraries]
    needs = {
        "layerzoo.kernels": ";".join(f"{KERNELS}/{file.name}" for file in files),
        "layerzoo.schemas": ";".join(str(op._schema) for op in ops),
    }
    torch._inductor.aoti_compile_and_package(
        program,
        package_path=str(path),
        inductor_configs={"aot_inductor.metadata": metadata | needs},
    )


def load(path: Path) -> Callable[..., Any]:
    return torch._inductor.aoti_load_package(str(path))


def _copy_library(name: str, device_type: str, folder: Path) -> Path:
    found = loader.locate(name, device_type)
    if not isinstance(found, Path):
        return prebuilt.export([found], folder)[0]
    folder.mkdir(exist_ok=True)
    return Path(shutil.copy(found, folder))
