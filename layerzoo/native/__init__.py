"""Finds the toolchain; builds, caches and loads the libraries in csrc."""

from layerzoo.native.errors import BuildError
from layerzoo.native.loader import backend, load

__all__ = ["BuildError", "backend", "load"]
