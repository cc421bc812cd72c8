"""Data sources, and the types that a source of your own returns."""

from layerzoo.data.sets import IGNORE, Batch, CloudSet, Splits, StreamedSet

__all__ = ["IGNORE", "Batch", "CloudSet", "Splits", "StreamedSet"]
