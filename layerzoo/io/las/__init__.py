"""LAS and LAZ: point formats through laspy, and compression through lazrs."""

from layerzoo.io.las.copying import copy
from layerzoo.io.las.reading import read_fields, scan
from layerzoo.io.las.writing import write

__all__ = ["copy", "read_fields", "scan", "write"]
