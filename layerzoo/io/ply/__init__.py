"""PLY, through plyfile.

plyfile parses and composes headers, and handles lists of uneven length. It would take the other
rows one at a time in Python, so they go through NumPy in one piece.
"""

from layerzoo.io.ply.copying import copy
from layerzoo.io.ply.reading import read, scan
from layerzoo.io.ply.writing import write

__all__ = ["copy", "read", "scan", "write"]
