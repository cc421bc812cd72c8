"""Delimited text, as programs export it and as people save it from spreadsheets."""

from layerzoo.io.text.copying import copy
from layerzoo.io.text.reading import is_prose, read, scan
from layerzoo.io.text.writing import write

__all__ = ["copy", "is_prose", "read", "scan", "write"]
