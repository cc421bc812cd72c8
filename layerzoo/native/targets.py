"""The hardware that a library is built for, and whether this machine can run it."""

import ctypes
import functools
import os
import platform
import re
from dataclasses import dataclass
from typing import ClassVar

import torch

from layerzoo.native.errors import BuildError, Unavailable

OLDEST_ARCHITECTURE = 75

# The names that torch accepts in TORCH_CUDA_ARCH_LIST, in lower case.
_GENERATIONS = {
    "kepler": "3.5+PTX",
    "kepler+tesla": "3.7",
    "maxwell": "5.0;5.2+PTX",
    "maxwell+tegra": "5.3",
    "pascal": "6.0;6.1+PTX",
    "volta": "7.0+PTX",
    "volta+tegra": "7.2",
    "turing": "7.5+PTX",
    "ampere": "8.0;8.6+PTX",
    "ampere+tegra": "8.7",
    "ada": "8.9+PTX",
    "hopper": "9.0+PTX",
    "blackwell": "10.0;10.3;12.0;12.1+PTX",
    "blackwell+tegra": "11.0",
}
_LIST_ITEM = re.compile(r"[^;,\s]+")

_AVX2 = ("-mavx2", "-mfma", "-mf16c", "-mbmi", "-mbmi2")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")
CPU_LEVELS: dict[str, tuple[str, ...]] = {"baseline": ()}
if platform.machine() == "x86_64":
    CPU_LEVELS |= {"avx2": _AVX2, "avx512": _AVX512}


@dataclass(frozen=True)
class CpuTarget:
    level: str
    device_type: ClassVar[str] = "cpu"

    @property
    def tag(self) -> str:
        return f"cpu-{platform.machine()}-{self.level}"

    @property
    def flags(self) -> tuple[str, ...]:
        return CPU_LEVELS[self.level]


@dataclass(frozen=True)
class CudaTarget:
    release: int  # CUDA's major version, which the driver must reach
    architectures: tuple[int, ...]  # machine code, as in 90 for sm_90
    ptx: int | None = None  # code that the driver compiles for this architecture or any later one
    device_type: ClassVar[str] = "cuda"

    @property
    def tag(self) -> str:
        codes = [f"sm{architecture}" for architecture in self.architectures]
        return "-".join([f"cuda{self.release}", *codes, *([f"ptx{self.ptx}"] if self.ptx else [])])

    @classmethod
    def from_tag(cls, tag: str) -> "CudaTarget":
        def numbers(prefix: str) -> list[int]:
            return [int(number) for number in re.findall(rf"\b{prefix}(\d+)", tag)]

        return cls(numbers("cuda")[0], tuple(numbers("sm")), max(numbers("ptx"), default=None))

    @property
    def flags(self) -> tuple[str, ...]:
        # Hopper's own instructions need the "a" variant, which every 9.x device runs.
        names = ["90a" if number == 90 else str(number) for number in self.architectures]
        flags = [f"-gencode=arch=compute_{name},code=sm_{name}" for name in names]
        if self.ptx:
            flags.append(f"-gencode=arch=compute_{self.ptx},code=compute_{self.ptx}")
        return tuple(flags)

    def runs_on(self, device: int) -> bool:
        if self.ptx and self.ptx <= device:
            return True
        return any(built // 10 == device // 10 and built <= device for built in self.architectures)


Target = CpuTarget | CudaTarget


def runnable_cpu_targets() -> list[CpuTarget]:
    """Best first. Follows torch's choice, so ATEN_CPU_CAPABILITY lowers ours too."""
    levels = list(CPU_LEVELS)
    capability = torch.backends.cpu.get_cpu_capability().lower()
    best = levels.index(capability) if capability in levels else 0
    return [CpuTarget(level) for level in levels[best::-1]]


def device_architectures() -> list[int]:
    capabilities = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    return sorted({10 * major + minor for major, minor in capabilities})


@functools.cache
def driver_release() -> int | None:
    """The newest major version of CUDA that the driver runs, or None without a driver."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return version.value // 1000 or None


def parse_architectures(text: str) -> tuple[list[int], int | None]:
    """Reads a list in the form of TORCH_CUDA_ARCH_LIST, such as "8.0;9.0+PTX" or "Ampere"."""
    architectures, ptx = set(), None
    numbers = _LIST_ITEM.sub(lambda item: _GENERATIONS.get(item[0].lower(), item[0]), text)
    for item in _LIST_ITEM.findall(numbers):
        match = re.fullmatch(r"(?:sm_?)?(\d+)\.?(\d)[af]?(\+PTX)?", item, re.IGNORECASE)
        if not match:
            raise BuildError(
                f"can't read the GPU architecture {item!r}; write numbers, as in '8.0;9.0+PTX', "
                "or generations, as in 'Ampere;Hopper'"
            )
        number = int(match[1] + match[2])
        architectures.add(number)
        if match[3]:
            ptx = max(ptx or 0, number)
    return sorted(architectures), ptx


def cuda_target(release: int, known: list[int], requested: str | None = None) -> CudaTarget:
    """For the requested architectures, else TORCH_CUDA_ARCH_LIST's, else this machine's GPUs.

    `known` lists what the compiler can target; a newer GPU gets its latest PTX.
    """
    listed = requested or os.environ.get("TORCH_CUDA_ARCH_LIST")
    wanted, ptx = parse_architectures(listed) if listed else (device_architectures(), None)
    if not wanted:
        raise Unavailable("no GPU is visible; name an architecture in TORCH_CUDA_ARCH_LIST")
    # Container images list older architectures too, so those are dropped, not refused.
    supported = [number for number in wanted if number >= OLDEST_ARCHITECTURE]
    if not supported:
        raise Unavailable(
            f"the kernels need sm_{OLDEST_ARCHITECTURE} or newer, not sm_{wanted[-1]}"
        )
    for_driver = [number for number in supported if number not in known or number == ptx]
    ptx = max((old for old in known if for_driver and old <= for_driver[0]), default=None)
    return CudaTarget(release, tuple(number for number in supported if number in known), ptx)
