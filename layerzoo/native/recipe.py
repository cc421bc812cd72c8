"""The commands that turn a library's sources into a shared object for one target."""

from dataclasses import dataclass
from pathlib import Path

import torch

from layerzoo.native.sources import BINDING, Unit, digest, units_of
from layerzoo.native.targets import CudaTarget, Target
from layerzoo.native.toolchain import Nvcc, find_cxx

TORCH = Path(torch.__file__).parent
STABLE_ABI_OF_TORCH_2_10 = "-DTORCH_TARGET_VERSION=0x020a000000000000"

# CUDA libraries link against a stand-in for libtorch_cuda, so that CPU torch can build them.
# It is never loaded: torch's own library answers to the same name.
STUB = "libtorch_cuda.so"
STUB_SOURCE = """\
extern "C" void aoti_torch_get_current_cuda_stream() {}
extern "C" void aoti_torch_cuda_caching_allocator_raw_alloc() {}
extern "C" void aoti_torch_cuda_caching_allocator_raw_delete() {}
"""

_HOST_FLAGS = ("-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-fno-strict-aliasing")
_LINKER_FLAGS = "--no-undefined,--no-as-needed,--exclude-libs,ALL,--strip-all"


@dataclass(frozen=True)
class Compilation:
    unit: Unit
    command: tuple[str, ...]
    key: str

    @property
    def file_name(self) -> str:
        return f"{self.unit.path.replace('/', '-')}-{self.key}.o"


@dataclass(frozen=True)
class Recipe:
    library: str
    target: Target
    compilations: tuple[Compilation, ...]
    linker: tuple[str, ...]
    link_flags: tuple[str, ...]

    @property
    def file_name(self) -> str:
        """In the cache, where the compiler and its flags are part of the key."""
        key = digest(*(compilation.key for compilation in self.compilations), _LINKER_FLAGS)
        return f"{self.library}-{key}-{self.target.tag}.so"

    @property
    def portable_name(self) -> str:
        units = [compilation.unit for compilation in self.compilations]
        return f"{portable_prefix(self.library, units)}{self.target.tag}.so"


def portable_prefix(library: str, units: list[Unit]) -> str:
    """Prebuilt libraries are keyed by their sources alone: they load where no compiler is."""
    return f"{library}-{digest(*(unit.key for unit in units))}-"


def make_recipe(library: str, target: Target, nvcc: Nvcc | None = None) -> Recipe:
    compilations = tuple(
        _compilation(unit, target, nvcc) for unit in units_of(library, target.device_type)
    )
    torch_flags = (f"-L{TORCH / 'lib'}", "-ltorch_cpu")
    if nvcc is None:
        linker = (*find_cxx().command, "-shared", f"-Wl,{_LINKER_FLAGS}")
        return Recipe(library, target, compilations, linker, torch_flags)
    linker = (*_nvcc_command(nvcc), "-shared", "--no-device-link", "-Xlinker", _LINKER_FLAGS)
    # pip's toolkit keeps its libraries in lib, where nvcc doesn't look.
    cudart = ("--cudart=static", f"-L{nvcc.path.parents[1] / 'lib'}")
    return Recipe(
        library, target, compilations, linker, (*cudart, f"-l:{STUB}", "-L.", *torch_flags)
    )


def _nvcc_command(nvcc: Nvcc) -> tuple[str, ...]:
    # A launcher such as ccache may stand before the compiler in CXX.
    host = [word for word in find_cxx().command if not word.startswith("-")][-1]
    return (str(nvcc.path), f"-ccbin={host}")


def _compilation(unit: Unit, target: Target, nvcc: Nvcc | None) -> Compilation:
    cxx = find_cxx()
    program, versions = cxx.command, [cxx.version]
    flags = ["-std=c++20", "-I."]
    if unit.path.endswith(BINDING):
        # Free of the target, so that one object serves every CPU level.
        flags += ["-O1", "-Wall", *_HOST_FLAGS, STABLE_ABI_OF_TORCH_2_10]
        flags += ["-DUSE_CUDA"] if isinstance(target, CudaTarget) else []
        program += ("-isystem", str(TORCH / "include"))
    elif nvcc is None:
        flags += ["-O3", "-Wall", "-Wno-psabi", "-fno-math-errno", "-fno-trapping-math"]
        flags += ["-fopenmp-simd", *_HOST_FLAGS, *target.flags]
    else:
        flags += ["-O3", "--expt-relaxed-constexpr", "-Xfatbin=-compress-all"]
        flags += [f"-Xcompiler={','.join(_HOST_FLAGS)}", *target.flags]
        program = _nvcc_command(nvcc)
        versions.append(nvcc.version)
    key = digest(unit.key, *versions, *cxx.command[1:], *flags)
    return Compilation(unit, (*program, *flags), key)
