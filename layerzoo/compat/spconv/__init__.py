"""Stands in for spconv 2: `import layerzoo.compat.spconv.pytorch as spconv`."""

from layerzoo.compat._missing import refuse_other_names
from layerzoo.compat.spconv import constants, core, pytorch
from layerzoo.compat.spconv.core import ConvAlgo

__all__ = ["ConvAlgo", "constants", "core", "pytorch"]
__getattr__ = refuse_other_names("spconv")
__version__ = "2.3.8"  # of the library that it follows; its users parse this
