"""Splits a library for its first use, so that a kernel compiles only for the dtypes it meets.

csrc/variants/variants.h has the other half. What is built ahead of time is always whole.
"""

import ctypes
import re
from dataclasses import replace
from pathlib import Path

from layerzoo.native.build import build, open_library
from layerzoo.native.errors import BuildError
from layerzoo.native.recipe import Compilation, Recipe
from layerzoo.native.sources import BINDING, digest

# With their types in C++, in the order of DType.
_DTYPES = ("float16", "Half"), ("bfloat16", "BFloat16"), ("float32", "float"), ("float64", "double")
_KERNEL = re.compile(rb"^LZ_VARIANTS\((\w+)", re.MULTILINE)
_Loader = ctypes.CFUNCTYPE(
    ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t
)
_loaders: list[object] = []  # keeps them alive, as C holds only their addresses


def kernels_of(whole: Recipe) -> dict[str, Compilation]:
    """The kernels that come in variants, by name."""
    return {
        name.decode(): compilation
        for compilation in whole.compilations
        for name in _KERNEL.findall(compilation.unit.files[compilation.unit.path])
    }


def core_of(whole: Recipe) -> Recipe:
    """The library without those kernels. Once loaded, it needs `supply`."""
    left_out = kernels_of(whole).values()
    compilations = tuple(
        _defining("LZ_ON_DEMAND", part) if part.unit.path.endswith(BINDING) else part
        for part in whole.compilations
        if part not in left_out
    )
    return replace(whole, compilations=compilations)


def variant_of(whole: Recipe, kernel: str, dtype: int) -> Recipe:
    name, cpp_type = _DTYPES[dtype]
    part = _defining(f"LZ_DTYPE={cpp_type}", kernels_of(whole)[kernel])
    library = f"{whole.library}.{Path(part.unit.path).stem}.{name}"
    return replace(whole, library=library, compilations=(part,))


def supply(core: ctypes.CDLL, whole: Recipe) -> None:
    """Has `core` call back for each variant that it lacks, from whichever thread runs the op."""

    def load(kernel: bytes, dtype: int, reason: int, room: int) -> int | None:
        try:
            variant = open_library(build([variant_of(whole, kernel.decode(), dtype)])[0])
            return ctypes.cast(variant[f"layerzoo_{kernel.decode()}"], ctypes.c_void_p).value
        except BaseException as error:  # No exception can pass through C, so the op raises anew.
            stopped = f"building {whole.library} was stopped by {error!r}"
            text = (str(error) if isinstance(error, BuildError) else stopped).encode()[-room:]
            ctypes.memmove(reason, text, len(text))
            return None

    _loaders.append(loader := _Loader(load))
    core.layerzoo_supply_variants(loader)


def _defining(macro: str, part: Compilation) -> Compilation:
    return Compilation(part.unit, (*part.command, f"-D{macro}"), digest(part.key, macro))
