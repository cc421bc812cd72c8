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

OLDEST_RELEASE = 12  # of CUDA: the first whose nvcc compiles C++20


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
    """The first nvcc from CUDA_HOME, pip or PATH that compiles the kernels for this driver."""
    driver = driver_release() if for_this_machine else None
    too_new, too_old = [], []
    for path in _nvcc_candidates():
        found = re.search(r"\bV((\d+)\.[\d.]+)", _ask(str(path), "--version"))
        if not found:
            raise BuildError(f"{path} --version names no CUDA version; reinstall the toolkit")
        version, release = found[1], int(found[2])
        if release < OLDEST_RELEASE:
            too_old.append(f"{path} is CUDA {version}")
        elif driver is not None and release > driver:
            too_new.append(f"{path} is CUDA {version}")
        else:
            known = re.findall(r"compute_(\d+)", _ask(str(path), "--list-gpu-arch"))
            return Nvcc(path, version, sorted({int(number) for number in known}))
    if driver is not None and driver < OLDEST_RELEASE:
        raise Unavailable(
            f"the NVIDIA driver runs CUDA {driver} at most, and the kernels need "
            f"CUDA {OLDEST_RELEASE} or newer; update the driver"
        )
    if too_new:
        raise Unavailable(
            f"the NVIDIA driver runs CUDA {driver} at most, but {too_new[0]}; "
            f"update the driver, or set CUDA_HOME to a CUDA {driver} toolkit"
        )
    cause = "nvcc was not found"
    if too_old:
        cause = f"the kernels need CUDA {OLDEST_RELEASE} or newer, but {too_old[0]}"
    elif home := os.environ.get("CUDA_HOME"):
        cause = f"CUDA_HOME names {home}, which has no bin/nvcc"
    raise Unavailable(
        f"{cause}; install layerzoo's `nvcc` extra (CUDA 13), "
        "or set CUDA_HOME to a CUDA 12 or 13 toolkit"
    )


def advice_on(compiler_output: str) -> str:
    """What to do about a build that failed with this output."""
    # The toolkit's own header knows which host compilers it takes.
    if newest := re.search(r"gcc versions later than (\d+) are not supported", compiler_output):
        return (
            f"This nvcc takes g++ {newest[1]} at most. Install that and name it "
            f"(apt install g++-{newest[1]}; export CXX=g++-{newest[1]}), or use a newer nvcc: "
            "set CUDA_HOME to its toolkit, or unset CUDA_HOME and install layerzoo's `nvcc` extra."
        )
    if "unsupported clang version" in compiler_output:
        return "This nvcc doesn't take your clang. Use g++ (export CXX=g++), or a newer nvcc."
    return (
        "Run `layerzoo doctor` to check the toolchain, "
        "or set LAYERZOO_BACKEND=reference to run without native code."
    )


def find_ninja() -> str:
    # The environment's own comes first: its bin folder need not be on PATH.
    found = shutil.which("ninja", path=Path(sys.executable).parent) or shutil.which("ninja")
    if not found:
        raise Unavailable("ninja was not found; run `pip install ninja`")
    return found


def _nvcc_candidates() -> Iterator[Path]:
    paths = [Path(home, "bin", "nvcc")] if (home := os.environ.get("CUDA_HOME")) else []
    paths += [path for folder in sys.path for path in Path(folder).glob("nvidia/cu*/bin/nvcc")]
    if on_path := shutil.which("nvcc"):
        paths.append(Path(on_path))
    paths.append(Path("/usr/local/cuda/bin/nvcc"))
    return (path.resolve() for path in paths if path.is_file())


def _ask(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        raise BuildError(f"`{shlex.join(command)}` failed: {error}") from error
