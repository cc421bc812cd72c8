"""Finds the C++ compiler, nvcc and ninja."""

import functools
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from layerzoo.native.errors import BuildError, Unavailable
from layerzoo.native.targets import driver_release


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    version: str


@dataclass(frozen=True)
class Nvcc:
    path: Path
    version: str
    architectures: list[int]

    @property
    def release(self) -> int:
        return int(self.version.split(".")[0])


@functools.cache
def find_cxx() -> Compiler:
    if sys.platform != "linux":
        raise Unavailable("the kernels are built on Linux only; on Windows, use WSL")
    chosen = os.environ.get("CXX")
    for name, *options in [shlex.split(chosen)] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if path := shutil.which(name):
            version = _ask(path, *options, "--version").partition("\n")[0]
            return Compiler((path, *options), version)
    if chosen:
        raise Unavailable(f"CXX names {chosen!r}, which was not found; correct or unset CXX")
    raise Unavailable("no C++ compiler was found; install g++ 10 or newer (apt install g++)")


@functools.cache
def find_nvcc(for_this_machine: bool = True) -> Nvcc:
    """The first nvcc from pip, CUDA_HOME or PATH whose code the driver, if it matters, can run."""
    driver = driver_release() if for_this_machine else None
    too_new = None
    for path in _nvcc_candidates():
        version = re.search(r"\bV(\d+\.[\d.]+)", _ask(str(path), "--version"))
        if not version:
            raise BuildError(f"{path} --version names no CUDA version; reinstall the toolkit")
        known = re.findall(r"compute_(\d+)", _ask(str(path), "--list-gpu-arch"))
        nvcc = Nvcc(path, version[1], sorted({int(number) for number in known}))
        if driver is None or nvcc.release <= driver:
            return nvcc
        too_new = nvcc
    if too_new:
        raise Unavailable(
            f"the NVIDIA driver runs CUDA {driver} at most, but {too_new.path} is CUDA "
            f"{too_new.version}; update the driver, or set CUDA_HOME to a CUDA {driver} toolkit"
        )
    raise Unavailable(
        "nvcc was not found; install layerzoo's `nvcc` extra (CUDA 13), "
        "or set CUDA_HOME to a CUDA 12 or 13 toolkit"
    )


def find_ninja() -> str:
    # The environment's own comes first: its bin folder need not be on PATH.
    found = shutil.which("ninja", path=Path(sys.executable).parent) or shutil.which("ninja")
    if not found:
        raise Unavailable("ninja was not found; run `pip install ninja`")
    return found


def _nvcc_candidates() -> Iterator[Path]:
    paths = [path for folder in sys.path for path in Path(folder).glob("nvidia/cu*/bin/nvcc")]
    if home := os.environ.get("CUDA_HOME"):
        paths.append(Path(home, "bin", "nvcc"))
    if on_path := shutil.which("nvcc"):
        paths.append(Path(on_path))
    paths.append(Path("/usr/local/cuda/bin/nvcc"))
    return (path.resolve() for path in paths if path.is_file())


def _ask(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        raise BuildError(f"`{shlex.join(command)}` failed: {error}") from error
