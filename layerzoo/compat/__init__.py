"""Other libraries' functions, with their signatures, layouts and padding, over `layerzoo.ops`."""

from layerzoo.compat._install import install

__all__ = ["install"]
